"""The errors of HTTP clients and model SDKs, on their way between processes."""

import asyncio
import gzip
import json
import subprocess
import sys
import threading
import traceback
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
from google import genai
from langchain_openai import ChatOpenAI

from stepstore.graphs import http_copies
from stepstore.graphs.values import Values
from stepstore.values.serializer import StrictSerializer
from tests.support.commands import ROOT
from tests.support.servers import CLOSED_ADDRESS

WORD = "hunter2"  # In every credential, and in no line that a traceback shows.
KEY = "sk-hunter2-of-the-request"
HEADERS = {"Authorization": f"Bearer {KEY}", "x-api-key": KEY, "Cookie": "a=b; id=hunter2-cookie"}
BODY = {"error": {"message": "Slow down, café.", "code": 429}}
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
values = Values(StrictSerializer(()))


class Limited(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        echo = {"wrong key": KEY, "cookie": self.headers["cookie"]}
        body = gzip.compress(json.dumps(echo if "echo" in self.path else BODY).encode())
        self.send_response(429)
        self.send_header("Retry-After", "7")
        self.send_header("X-RateLimit-Remaining-Tokens", "12345678")
        self.send_header("Set-Cookie", "id=hunter2-new")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Limited) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def keyed_url(host, path="v1"):
    return f"http://me:hunter2@{host}/{path}?appid=hunter2%2F&n=1"


def with_openai(host):
    client = openai.OpenAI(api_key=KEY, base_url=f"http://{host}", max_retries=0)
    client.chat.completions.create(**ASK, extra_query={"key": WORD})


def with_langchain(host):
    ChatOpenAI(api_key=KEY, base_url=f"http://{host}", max_retries=0).invoke("Hi")


def with_anthropic(host):
    with anthropic.Anthropic(api_key=KEY, base_url=f"http://{host}", max_retries=0) as client:
        client.messages.create(**ASK)


def with_google(host):
    with genai.Client(api_key=KEY, http_options={"base_url": f"http://{host}"}) as client:
        client.models.generate_content(model="m", contents="Hi")


def with_httpx(host):
    httpx.post(keyed_url(host), headers=HEADERS, json={"secret": WORD}).raise_for_status()


def with_httpx2(host):
    httpx2.post(keyed_url(host), headers=HEADERS).raise_for_status()


def with_requests(host):
    requests.post(keyed_url(host), headers=HEADERS, data={"secret": WORD}).raise_for_status()


async def from_aiohttp(host):
    async with aiohttp.ClientSession(headers=HEADERS) as session:
        response = await session.post(f"http://{host}/v1?appid={WORD}")
        await response.read()
        return response


def with_aiohttp(host):
    asyncio.run(from_aiohttp(host)).raise_for_status()


def with_urllib(host):
    urllib.request.urlopen(urllib.request.Request(f"http://{host}/?appid={WORD}", b"", HEADERS))


def raised(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error
    raise AssertionError("It did not raise.")


def passed_on(error):
    """Twice, as from a node to its graph and then to the caller."""
    for _ in range(2):
        stored = values.dump_error(error)
        assert b"hunter2" not in stored[1]
        error = values.load_error(stored)
        assert "hunter2" not in "".join(traceback.format_exception(error))
    return error


SDKS = [with_openai, with_langchain, with_anthropic, with_google]


@pytest.mark.parametrize("call", [*SDKS, with_httpx, with_httpx2, with_requests])
def test_a_response_survives_without_credentials(host, call):
    error = raised(call, host)
    found = passed_on(error)
    response = found.response
    assert (type(found), type(response)) == (type(error), type(error.response))
    assert (response.status_code, response.json()) == (429, BODY)
    assert response.text == error.response.text
    assert response.headers["RETRY-AFTER"] == "7"
    assert dict(response.headers) == {
        name: value for name, value in error.response.headers.items() if "hunter2" not in value
    }
    assert response.request.method == "POST"
    assert str(response.request.url).startswith(f"http://{host}/")
    assert "authorization" not in response.request.headers
    assert call not in SDKS or str(found) == str(error)
    assert "429" in str(raised(response.raise_for_status))


@pytest.mark.parametrize("call", [with_aiohttp, with_urllib])
def test_an_error_that_has_the_headers_itself_keeps_them(host, call):
    error = raised(call, host)
    found = passed_on(error)
    assert isinstance(found, type(error))
    assert (found.status, found.headers["retry-after"]) == (429, "7")


def test_another_librarys_response_comes_back_as_a_copy(host):
    error = genai.errors.ClientError(429, BODY, asyncio.run(from_aiohttp(host)))
    response = passed_on(error).response
    assert (response.status, response.headers["retry-after"], response.json()) == (429, "7", BODY)


@pytest.mark.parametrize("call", [with_openai, with_httpx, with_requests])
def test_an_error_without_a_response_keeps_its_request(call):
    assert passed_on(raised(call, CLOSED_ADDRESS)).request.method == "POST"


def test_a_key_is_masked_wherever_it_is_quoted(host):
    def wraps():
        try:
            httpx.post(keyed_url(host, "echo"), headers=HEADERS).raise_for_status()
        except httpx.HTTPStatusError as error:
            raise ValueError(f"{error} {error.response.text}", [error.response]) from None

    group = ExceptionGroup("all", [raised(wraps), raised(with_requests, host)])
    first, second = passed_on(group).exceptions
    assert first.args[1][0].json()["wrong key"] == "*" * len(KEY)
    assert second.response.status_code == 429
    assert b"hunter2" not in values.dump({"failed": list(group.exceptions)}, "The state")[1]


def test_the_names_of_cookies_and_ordinary_parameters_stay_in_a_body():
    url, cookie = "http://a.test/?keyword=aardvarks", {"cookie": "session_id=hunter2-cookie"}
    body = {"session_id": "aardvarks"}
    response = httpx.Response(404, json=body, request=httpx.Request("GET", url, headers=cookie))
    assert passed_on(raised(response.raise_for_status)).response.json() == body


def test_an_error_without_a_request_keeps_its_text():
    error = ValueError("No page https://a.test/?key=12345678 \ud800")
    assert "https://a.test/?key=12345678" in str(passed_on(error))


def test_a_body_that_was_not_read_is_not_waited_for(host):
    with requests.post(keyed_url(host), stream=True) as response:
        assert passed_on(raised(response.raise_for_status)).response.content == b""
        assert response.json() == BODY


def test_a_process_without_the_libraries_imports_none_and_reads_the_response(host):
    script = """if True:
        import sys
        from stepstore.values.serializer import StrictSerializer
        from stepstore.graphs.values import Values
        before = set(sys.modules)
        error = Values(StrictSerializer(())).load_error(("fields", sys.stdin.buffer.read()))
        assert "openai" not in sys.modules and set(sys.modules) == before
        print(type(error).__name__, error.response.headers["retry-after"])"""
    stored = values.dump_error(raised(with_openai, host))[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, input=stored, stdout=-1)
    assert done.stdout.split() == [b"RemoteError", b"7"]


@pytest.mark.parametrize("library", ["urllib.request", "httpx_absent"])
def test_only_an_imported_http_library_is_called(library):
    request = http_copies.Request(library, "GET", "http://a.test/")
    assert passed_on(ValueError(request)).args == (request,)
