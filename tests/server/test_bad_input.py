"""Requests that are wrong, too large, or from where they should not be."""

import asyncio
import json

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from stepstore.errors import ConfigurationError
from stepstore.server import reading, runs
from stepstore.server.responses import EVENTS, LongResponse
from tests.server.support import in_process, new_thread, only_ours, status_of

pytestmark = only_ours
RUN = {"assistant_id": "steps"}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


async def test_a_wrong_request_is_refused_with_its_cause(api, http):
    thread = await new_thread(api)
    wrong = [
        ("/threads", {"supersteps": []}, "`supersteps` is not supported"),
        ("/threads", {"ttl": {"ttl": 5}}, "`ttl` is not supported"),
        ("/threads", {"thread_id": "mine"}, "`thread_id`: Input should be a valid UUID"),
        ("/threads", {"metadata": {"a": "x" * 70_000}}, "at most 65,536 bytes"),
        ("/threads", [], "must be a JSON object"),
        ("/threads/search", {"limit": 1001}, "`limit`"),
        ("/threads/search", {"sort_by": "id; --"}, "`sort_by`"),
        ("/threads/search", {"select": ["secret"]}, "`select` has 'secret'"),
        ("/threads/search", {"extract": {"a": "values..x"}}, "must be a path"),
        (f"/threads/{thread}/state", {"values": {}}, "has no graph yet"),
        (f"/threads/{thread}/runs", {}, "`assistant_id`: Field required"),
        (f"/threads/{thread}/runs", RUN | {"stream_mode": ["events"]}, "`stream_mode.0`"),
        (f"/threads/{thread}/runs", RUN | {"multitask_strategy": "x"}, "`multitask_strategy`"),
        (f"/threads/{thread}/runs", RUN | {"config": {"callbacks": [1]}}, "callbacks cannot"),
        (f"/threads/{thread}/runs", RUN | {"command": {}}, "needs a goto"),
        (
            f"/threads/{thread}/runs",
            RUN | {"input": {"a": 1}, "command": {"resume": 1}},
            "not both",
        ),
        (f"/threads/{thread}/runs", RUN | {"input": nested(100)}, "deeper than 100 levels"),
        (f"/threads/{thread}/runs", RUN | {"after_seconds": -1}, "`after_seconds`"),
        ("/runs/crons", RUN | {"schedule": "0 0 * * *", "timezone": "../x"}, "`timezone`"),
        ("/runs/cancel", {}, "Give a `status`"),
    ]
    for path, body, cause in wrong:
        answer = await http.post(path, json=body)
        assert (answer.status_code, cause in answer.json()["detail"]) == (422, True), answer.text
    for content in (b"{", b"\xff", b"[" * 1_000_000, b'{"metadata": {"a": NaN}}'):
        assert "not valid JSON" in (await http.post("/threads", content=content)).json()["detail"]
    assert (await http.post("/runs/batch")).json() == {
        "detail": "This server has no route POST /runs/batch."
    }
    assert await api.runs.list(thread) == []
    ignored = {
        "feedback_keys": ["a"],
        "langsmith_tracing": {"project_name": "p"},
        "durability": "exit",
    }
    assert [part async for part in api.runs.stream(thread, "steps", input={}, **ignored)][-1].data[
        "status"
    ] == "success"


async def test_json_stays_data_and_comes_back_as_it_went(api):
    constructor = {"lc": 1, "type": "constructor", "id": ["pathlib", "Path"], "kwargs": {}}
    for given in (constructor, {"text": "a\0\n\ndata: é😀", "deep": nested(97), "big": 2**63}):
        thread = await new_thread(api)
        output = await api.runs.wait(thread, "mirror", input={"given": given})
        assert (output["given"], output["seen"]["type"]) == (given, "dict")
        assert (await api.threads.get_history(thread))[0]["values"]["given"] == given


async def test_a_large_body_is_refused_before_it_is_read(embed):
    http, sent = embed().client().http.client, 0

    async def endless():
        nonlocal sent
        while True:
            sent += 2**20
            yield b" " * 2**20

    for headers, most in [({"content-length": str(2**40)}, 0), ({}, reading.LARGEST_BODY + 2**20)]:
        answer = await http.post("/threads", content=endless(), headers=headers)
        assert (answer.status_code, sent) == (422, most)
        assert "26,214,400 bytes" in answer.json()["detail"]


async def test_a_threads_delayed_runs_have_a_limit(embed, monkeypatch):
    monkeypatch.setattr(runs, "LONGEST_QUEUE", 2)
    api = embed().client()
    thread = await new_thread(api)
    for _ in range(2):
        await api.runs.create(thread, "steps", after_seconds=60)
    assert await status_of(api.runs.create(thread, "steps", after_seconds=60)) == 409
    await api.runs.create(thread, "steps", multitask_strategy="interrupt")
    assert [each["status"] for each in await api.runs.list(thread)] == [
        "pending",
        *["interrupted"] * 2,
    ]


async def test_nothing_more_is_made_for_a_reader_who_does_not_read():
    made, is_blocked, closing = [], asyncio.Event(), asyncio.Event()

    async def body():
        while True:
            made.append(b"x")
            yield b"x"

    async def send(message):
        if message.get("body"):
            is_blocked.set()
            await asyncio.Event().wait()

    sending = asyncio.create_task(
        LongResponse(body(), EVENTS, {}, closing)({}, asyncio.Event().wait, send)
    )
    await is_blocked.wait()
    closing.set()
    await sending
    assert made == [b"x"]


async def test_without_a_token_only_this_machine_and_its_sites_may_ask(embed):
    server = embed(origins=["https://chat.example.com"])
    http = server.client().http.client
    for headers, status in [
        ({"host": "127.0.0.1:2024", "origin": "http://localhost:3000"}, 200),
        ({"origin": "https://chat.example.com"}, 200),
        ({"origin": "http://localhost.example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example.com"}, 403),
    ]:
        answer = await http.post("/threads/search", headers=headers)
        assert answer.status_code == status, headers
        assert ("Content-Location" in answer.headers.get("access-control-expose-headers", "")) == (
            status == 200
        )
    assert await status_of(server.client(client=("192.0.2.1", 1)).threads.search()) == 403
    with pytest.raises(ConfigurationError, match="needs a token"):
        embed(hosts=["agents.example.com"])


async def test_a_token_is_needed_on_every_route_but_the_health_check(embed):
    cors = {"allow_origins": ["https://chat.example.com"]}
    server = embed(
        token="s3cret", hosts=["agents.example.com"], http={"cors": cors, "disable_store": True}
    )
    outer = Starlette(routes=[Mount("/agents", server)])
    http = in_process(
        outer, base_url="http://agents.example.com/agents", client=("192.0.2.1", 1)
    ).http.client
    for headers, status in [
        ({}, 401),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": "s3cret"}, 200),
        ({"authorization": "Bearer s3cret"}, 200),
    ]:
        for method, path in [("POST", "/threads/search"), ("GET", "/info"), ("GET", "/hello")]:
            assert (await http.request(method, path, headers=headers)).status_code == status
    assert (await http.get("/ok")).status_code == 200
    assert (
        await http.post("/store/namespaces", headers={"x-api-key": "s3cret"})
    ).status_code == 404
    preflight = {"origin": "https://chat.example.com", "access-control-request-method": "POST"}
    assert (
        await http.options(
            "/threads", headers=preflight | {"access-control-request-headers": "x-api-key"}
        )
    ).is_success
