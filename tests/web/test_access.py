import httpx
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from stepstore.errors import ConfigurationError
from stepstore.web import create_app, server, sign_in
from tests.checkpoints.scenarios import Log, count
from tests.checkpoints.workflows import thread
from tests.support.agents import chain
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command

TOKEN = "a+b &é=%41"
DECODE = """url => fetch(url + '/decode', {
    method: 'POST', body: '{}', credentials: 'include',
    headers: {'Content-Type': 'application/json', 'X-Namespace': 'n', 'Authorization-Extras': 'x'},
}).then(response => response.status, () => 'blocked')"""


async def test_only_known_hosts_are_answered(store, ask):
    http = await ask(store, hosts=["agents.test"], behind_login=True)
    for host in ("localhost:8240", "127.0.0.1", "[::1]:80", "Agents.test:443"):
        assert (await http.get("/", headers={"Host": host})).status_code == 200, host
    for host in ("other.test", "localhost.other.test", "other.test@localhost", "[", "", "0.0.0.0"):
        assert (await http.get("/", headers={"Host": host})).status_code == 400, host


async def test_another_machine_needs_a_token_or_a_login(store, ask):
    async def status(**options):
        http = await ask(store, peer="192.0.2.1", **options)
        return (await http.get("/", headers={"Authorization": "Bearer secret"})).status_code

    assert await status() == 403
    assert await status(token="another") == 401
    assert await status(token="secret") == 200
    assert await status(behind_login=True) == 200
    with pytest.raises(ConfigurationError, match="needs a token"):
        create_app(store, hosts=["agents.test"])


async def test_a_codec_always_needs_a_token(store, open_store, connect, ask):
    with pytest.raises(ConfigurationError, match="decrypts"):
        create_app(await open_store(data_converter=ENCRYPTING), behind_login=True)
    http = await ask(store)
    assert (await http.post("/decode", json={})).status_code == 200
    await connect(store, data_converter=ENCRYPTING)
    assert (await http.post("/decode", json={})).status_code == 403


async def write_a_step(store, namespace=None):
    app = chain(count, state=Log).compile(checkpointer=store.checkpointer(namespace=namespace))
    await app.ainvoke({"log": []}, thread("t"))


@pytest.mark.parametrize(
    "settings", [{"redact": str}, {"plain_delta": False}, {"data_converter": ENCRYPTING}]
)
async def test_hidden_content_needs_a_token(store, open_store, ask, settings):
    worker = await open_store(**settings)
    with pytest.raises(ConfigurationError, match="needs a token"):
        create_app(worker, behind_login=True)
    viewers = [await ask(store), await ask(store, behind_login=True)]
    assert [(await http.get("/")).status_code for http in viewers] == [200, 200]
    await write_a_step(worker)
    for http in viewers:
        assert (await http.get("/value?id=t&n=1&part=delta")).status_code == 403
        assert (await http.post("/decode", json={})).status_code == 403
    http = await ask(worker, token="secret")
    shown = await http.get("/value?id=t&n=1&part=delta", headers={"Authorization": "secret"})
    assert shown.json() == {"log": ["count 0"]}


async def test_serve_refuses_where_only_the_workers_redact(open_store, database_url, namespace):
    await write_a_step(await open_store(redact=str))
    done = await stepstore_command(database_url, "serve", "--port", 0)
    assert (done.code, "needs a token" in done.err) == (1, True)


async def test_the_codec_server_needs_a_token_if_another_namespace_redacts(store, open_store, ask):
    await write_a_step(await open_store(redact=str), "another")
    http = await ask(store)
    assert (await http.get("/")).status_code == 200
    assert (await http.post("/decode", json={})).status_code == 403


async def test_every_route_needs_the_token(store, ask):
    http = await ask(store, token="sécret")
    for route in create_app(store).routes:
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": b"Bearer \xff"}):
            for method in ("GET", "POST"):
                response = await http.request(method, f"{route.path}?token=no", headers=headers)
                assert response.status_code == 401


async def test_a_browser_signs_in_and_only_named_sites_may_call(store, host, page):
    site = Starlette(routes=[Route("/", HTMLResponse("<p>A site</p>"))])
    named, other = await host(site), await host(site)
    url = await host(create_app(store, token=TOKEN, temporal_ui=f"{named}/temporal/"))

    await page.goto(named)
    assert await page.evaluate(DECODE, url) == 401
    await page.goto(f"{url}/?q=x#message-5")
    for typed in ("wrong", TOKEN):
        await expect(page.get_by_role("alert")).to_have_count(int(typed == TOKEN))
        await page.get_by_label("Token").fill(typed)
        await page.get_by_role("button", name="Sign in").click()
    await expect(page.locator("h1")).to_have_text("Sessions")
    assert page.url == f"{url}/?q=x#message-5"
    await page.goto(named)
    assert await page.evaluate(DECODE, url) == 200
    await page.goto(other)
    assert await page.evaluate(DECODE, url) == "blocked"

    await page.goto(url)
    async with page.expect_popup() as opened:
        await page.evaluate("void open('/charts')")
    other_tab = await opened.value
    await expect(other_tab.locator("main h1")).to_be_visible()
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    await expect(other_tab.get_by_role("alert")).to_contain_text("You are signed out")
    await expect(other_tab.locator("main")).to_be_hidden()
    await page.goto(named)
    assert await page.evaluate(DECODE, url) == 401


async def test_a_sign_in_ends_in_every_process_and_expires(store, open_store, ask, monkeypatch):
    first, second = await ask(store, token=TOKEN), await ask(await open_store(), token=TOKEN)

    async def new_cookie():
        first.cookies.clear()
        return (await first.post("/", data={"token": TOKEN})).headers["set-cookie"].split(";")[0]

    async def status(cookie):
        return (await second.get("/", headers={"Cookie": cookie})).status_code

    kept, ended = await new_cookie(), await new_cookie()
    assert await status(ended) == 200
    await first.post("/sign-out")
    assert [await status(each) for each in (kept, ended)] == [200, 401]
    assert await status(kept.replace(".", ".9", 1)) == 401  # A later time of expiry.
    monkeypatch.setattr(sign_in, "SIGN_IN_SECONDS", -1)
    assert await status(await new_cookie()) == 401


async def test_a_viewer_that_cannot_write_still_signs_out(open_store, ask, sql, database_url):
    name = database_url.rpartition("/")[2]
    await sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    http = await ask(await open_store(), token=TOKEN)
    cookie = (await http.post("/", data={"token": TOKEN})).headers["set-cookie"].split(";")[0]
    assert (await http.get("/")).status_code == 200
    assert "other processes" in (await http.post("/sign-out")).text
    assert (await http.get("/", headers={"Cookie": cookie})).status_code == 401


async def test_a_token_in_the_address_or_the_form_leads_only_to_this_site(store, ask):
    for written in ("a+b/c=", "a%2Bb%2Fc%3D"):
        http = await ask(store, token="a+b/c=")
        response = await http.get(f"/charts?token={written}&since=1h")
        assert (response.status_code, response.headers["location"]) == (303, "./charts?since=1h")
        assert (await http.get("/")).status_code == 200
    http = await ask(store, token=TOKEN)
    for path in ("/sign-in", "/a//other.test", "/http:other.test", "/%5C%5Cother.test%0D%0AA:b"):
        response = await http.post(path, data={"token": TOKEN})
        assert response.next_request.url.host == "127.0.0.1"
    for body in (b"\xff", b"token=" + b"x" * 100_000, b""):
        assert (await http.post("/sign-in", content=body)).status_code == 401
    foreign = {"Origin": "http://other.test", "Sec-Fetch-Site": "cross-site"}
    assert (await http.post("/sign-out", headers=foreign)).status_code == 403
    policy = (await http.get("/")).headers["content-security-policy"]
    assert "default-src 'none'; script-src 'self';" in policy


@pytest.mark.parametrize(
    "options", [{"origins": ["*"]}, {"temporal_ui": "localhost:8233"}, {"hosts": ["a.test:80"]}]
)
async def test_bad_settings_are_refused(store, options):
    with pytest.raises(ConfigurationError, match="Write it like"):
        create_app(store, token="secret", **options)


async def test_serve_allows_the_local_ui_and_named_origins(stack, serve):
    url = await serve("--allow-origin", "https://ui.test:443/")
    assert url.startswith("http://127.0.0.1:")
    async with httpx.AsyncClient(trust_env=False) as http:
        for origin in (stack.temporal_ui, "https://ui.test", "http://ui.test", "null"):
            allowed = origin in (stack.temporal_ui, "https://ui.test")
            response = await http.post(f"{url}/decode", json={}, headers={"Origin": origin})
            assert response.status_code == (200 if allowed else 403)
            assert ("access-control-allow-origin" in response.headers) is allowed


async def test_serve_refuses_in_one_line(database_url):
    codec = {"STEPSTORE_DATA_CONVERTER": "tests.support.codecs:ENCRYPTING"}
    with server.listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        for options, environment, words in [
            (["--host", "0.0.0.0"], {}, "needs a token"),
            ([], codec, "decrypts"),
            ([], {}, "Choose another --port"),
        ]:
            done = await stepstore_command(
                database_url, "serve", "--port", port, *options, **environment
            )
            assert (done.code, done.err.count("\n"), words in done.err) == (1, 1, True), done.err
