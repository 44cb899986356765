"""Two users under an `Auth` that filters by owner, and what else an `Auth` can say."""

import asyncio
from uuid import uuid4

import httpx
import pytest

from stepstore import Stepstore
from stepstore.server import routes
from stepstore.server.config import HttpSection
from tests.retention.support import talk
from tests.server.support import (
    auth_of_names,
    held_run,
    new_thread,
    only_ours,
    sdk,
    status_of,
    until,
)
from tests.support.servers import Sql

ROUTES = [(method, path) for method, path, _ in routes.table(HttpSection())]
MARK = "for-alices-eyes"


@pytest.fixture
async def users(auth_server):
    names = [f"{name}-{uuid4().hex}" for name in ("alice", "bob")]
    async with sdk(auth_server.url, names[0]) as alice, sdk(auth_server.url, names[1]) as bob:
        alice.name, bob.name = names
        yield alice, bob


def attempts(path, ids):
    """Bodies and queries that are valid for a route, and that aim at what the ids name."""
    run = {"assistant_id": "steps", "input": {}, "multitask_strategy": "rollback"}
    cron = {"assistant_id": "steps", "schedule": "0 0 1 1 *"}
    hers = {"assistant_id": ids["assistant_id"]}
    item = {"namespace": ["notes"], "key": "k"}
    owner = {"metadata": {"owner": ids["owner"]}}
    thread = {"thread_id": ids["thread_id"]}
    last = path.rpartition("/")[2]
    if path.endswith(("/runs", "/runs/stream", "/runs/wait")):
        steered = {"config": {"configurable": thread}, "checkpoint": thread}
        return [run | steered, run | hers, run | {"if_not_exists": "create"}]
    return {
        "threads": [thread, thread | {"if_exists": "do_nothing"}],
        "assistants": [
            hers | {"graph_id": "steps"},
            hers | {"graph_id": "steps", "if_exists": "do_nothing"},
        ],
        "crons": [cron, cron | hers],
        "search": [{}] if "store" in path else [{}, owner],
        "count": [{}, owner],
        "cancel": [{"status": "all"}, thread | {"run_ids": [ids["run_id"]]}],
        "latest": [{"version": 1}],
        "items": [item | {"value": {}}, item],
    }.get(last, [{}])


async def all_of(user, ids):
    thread = ids["thread_id"]
    return [
        await user.threads.search(),
        await user.threads.get_history(thread),
        await user.runs.list(thread),
        await user.assistants.search(),
        await user.assistants.get_versions(ids["assistant_id"]),
        await user.crons.search(),
        await user.store.search_items([]),
    ]


@only_ours
async def test_on_no_route_does_one_user_reach_anothers(users, auth_server, gate):
    alice, bob = users
    marked = {"metadata": {"note": MARK}}
    thread = await new_thread(alice, **marked)
    await alice.runs.wait(thread, "steps", input={"log": [MARK]})
    run = await held_run(alice, gate, thread, **marked)
    assistant = await alice.assistants.create("steps", name=MARK)
    cron = await alice.crons.create_for_thread(thread, "steps", schedule="0 0 1 1 *", **marked)
    await alice.store.put_item(["notes", MARK], "k", {"text": MARK})
    await alice.store.put_item(["notes"], "k", {"text": MARK})
    ids = {
        **run,
        "assistant_id": assistant["assistant_id"],
        "cron_id": cron["cron_id"],
        "checkpoint_id": (await alice.threads.get_state(thread))["checkpoint_id"],
        "namespace": "inner",
        "owner": alice.name,
    }
    unknown = {key: str(uuid4()) for key in ids}
    before, http = await all_of(alice, ids), bob.http.client

    async def ask(method, path, ids, body):
        query = (
            {"namespace": "notes", "key": "k"} if (method, path) == ("GET", "/store/items") else {}
        )
        return await http.request(method, path.format(**ids), json=body, params=query)

    for method, path in ROUTES:
        async with httpx.AsyncClient(base_url=auth_server.url) as stranger:
            assert (await stranger.request(method, path.format(**ids))).status_code == 401, path
        statuses = set()
        for body, other in zip(attempts(path, ids), attempts(path, unknown), strict=True):
            answer = await ask(method, path, ids, body)
            statuses.add(answer.status_code)
            assert MARK not in answer.text and alice.name not in answer.text, (method, path)
            if answer.status_code == 409:
                assert "if_not_exists" in body or path in ("/threads", "/assistants"), path
            elif "{" in path or body.get("assistant_id") == ids["assistant_id"]:
                assert answer.status_code == 404, (method, path, answer.text)
                fresh = {key: str(uuid4()) for key in ids} if "{" in path else unknown
                assert (await ask(method, path, fresh, other)).status_code == 404, (method, path)
            elif path.endswith("/count") and "store" not in path:
                listed = await http.post(path.replace("/count", "/search"), json=body)
                assert answer.json() == len(listed.json())
        assert statuses - {422} and max(statuses) < 500, f"Give {method} {path} a valid body."
    assert await all_of(alice, ids) == before
    assert before[2][0]["status"] == "running"


async def test_each_user_has_their_own(users):
    alice, bob = users
    thread = await new_thread(alice, metadata={"owner": bob.name})
    await alice.runs.wait(thread, "steps", input={})
    assert [each["metadata"]["owner"] for each in await alice.threads.search()] == [alice.name]
    assert await bob.threads.search() == await bob.assistants.search() == []
    assert await status_of(bob.threads.get(thread)) == 404
    assert await status_of(bob.threads.create(thread_id=thread)) == 409
    made = str(uuid4())
    await bob.runs.wait(made, "steps", input={}, if_not_exists="create")
    assert [each["thread_id"] for each in await bob.threads.search()] == [made]


async def test_a_handler_or_the_authenticator_refuses(auth_server):
    async with sdk(auth_server.url, "banned") as banned, sdk(auth_server.url) as nobody:
        assert await status_of(banned.threads.create()) == 403
        with pytest.raises(httpx.HTTPStatusError, match="Who are you"):
            await nobody.threads.create()
        assert (await nobody.http.get("/ok"))["ok"]


@only_ours
async def test_a_graph_gets_the_real_user_whose_secret_is_not_kept(users, auth_server):
    alice, _ = users
    keys = ["user_id", "langgraph_auth_user", "langgraph_auth_user_id", "__pregel_send", "run_id"]
    forged = dict.fromkeys(keys, "forged")
    config = {"configurable": forged | {"api_key": "key-of-the-call"}, "metadata": forged, **forged}
    thread = await new_thread(alice, metadata={"user_id": "forged"})
    modes = ["values", "tasks", "checkpoints", "debug"]
    options = {"config": config, "context": forged, "metadata": forged, "stream_mode": modes}
    run = await alice.runs.create(thread, "mirror", input={}, after_seconds=1, **options)
    seen = (await alice.runs.join(thread, run["run_id"]))["seen"]
    assert seen["user"] == [alice.name, len(f"secret-of-{alice.name}"), ["chat"]]
    assert (seen["user_id"], seen["langgraph_auth_user_id"], seen["private"]) == (
        alice.name,
        alice.name,
        [],
    )

    cron = await alice.crons.create("steps", schedule="0 0 1 1 *")
    assert cron["user_id"] == alice.name
    url = auth_server.environment["STEPSTORE_DATABASE_URL"]
    sql = Sql(url)
    labels = await sql.column(
        f"SELECT labels FROM stepstore.sessions WHERE session_id = '{thread}'"
    )
    assert labels == [{"user_id": alice.name}]

    async def is_forgotten():
        stored = await sql.column(
            "SELECT concat(encode(document, 'escape'), encode(call, 'escape')) FROM stepstore._api_run "
            "UNION ALL SELECT encode(document, 'escape') FROM stepstore._api_cron "
            "UNION ALL SELECT encode(request, 'escape') FROM stepstore._graph_run"
        )
        async with Stepstore(url) as store:
            blobs = await store._parts.reader.contents(
                await sql.column("SELECT id FROM stepstore._blob")
            )
        everything = str([stored, blobs])
        return f"secret-of-{alice.name}" not in everything and "key-of-the-call" not in everything

    await until(is_forgotten, 5)


@only_ours
async def test_a_session_that_the_api_did_not_make_cannot_be_claimed(
    users, auth_server, monkeypatch
):
    alice, id = users[0], str(uuid4())
    monkeypatch.setenv("TEMPORAL_NAMESPACE", auth_server.environment["TEMPORAL_NAMESPACE"])
    async with Stepstore(auth_server.environment["STEPSTORE_DATABASE_URL"]) as store:
        await talk(store, id)
    assert await status_of(alice.threads.get(id)) == 404
    assert await status_of(alice.threads.create(thread_id=id, if_exists="do_nothing")) == 409
    assert await status_of(alice.runs.create(id, "steps", input={}, if_not_exists="create")) == 409


@only_ours
async def test_a_crons_threads_are_its_users(users):
    alice, bob = users
    cron = await alice.crons.create(
        "steps", schedule="* * * * * *", input={}, on_run_completed="keep"
    )
    try:
        (thread, *_) = await until(alice.threads.search)
    finally:
        await alice.crons.delete(cron["cron_id"])
    assert thread["metadata"]["owner"] == alice.name
    assert await bob.threads.search() == []


async def test_the_most_specific_handler_decides_and_filters_have_operators(embed):
    auth = auth_of_names()

    @auth.on
    async def deny(ctx, value):
        return False

    @auth.on.threads
    async def shared(ctx, value):
        return {"readers": {"$contains": ctx.user.identity}, "kind": {"$eq": "team"}}

    @auth.on(resources="threads", actions=["create", "create_run"])
    async def anyone(ctx, value):
        return None

    @auth.on.threads.delete
    async def unknown_operator(ctx, value):
        return {"kind": {"$ne": "team"}}

    @auth.on.store
    async def own_namespaces(ctx, value):
        assert value["namespace"][:1] != ("admin",), "Not yours."
        value["namespace"] = (ctx.user.identity, *value["namespace"])

    server = embed(auth=auth)
    ann, bob, cat = (server.client(headers={"x-name": name}) for name in ("ann", "bob", "cat"))
    thread = await new_thread(ann, metadata={"readers": ["ann", "bob"], "kind": "team"})
    await new_thread(ann, metadata={"readers": ["ann"], "kind": ["team"]})
    assert await asyncio.gather(*(each.threads.count() for each in (ann, bob, cat))) == [1, 1, 0]
    # The handler for runs has no filter, so that for reading holds.
    assert await status_of(cat.runs.create(thread, "steps", after_seconds=60)) == 404
    await bob.runs.create(thread, "steps", after_seconds=60)
    assert await status_of(ann.threads.delete(thread)) == 500
    assert await status_of(ann.assistants.search()) == 403
    await ann.store.put_item(["notes"], "k", {})
    assert (await ann.store.get_item(["notes"], "k"))["namespace"] == ["ann", "notes"]
    assert await bob.store.get_item(["notes"], "k") is None
    assert await status_of(ann.store.search_items(["admin"])) == 403
    with pytest.raises(httpx.HTTPStatusError, match="No name for POST /threads"):
        await server.client().threads.create()


@pytest.mark.parametrize("is_covered", [False, True])
async def test_the_apps_own_routes_are_authenticated_if_it_says_so(embed, is_covered):
    server = embed(
        auth=auth_of_names(), http={"enable_custom_route_auth": is_covered, "mount_prefix": "/v1"}
    )
    nobody, ann = server.client().http.client, server.client(headers={"x-name": "ann"}).http.client
    assert (await nobody.get("/v1/hello")).status_code == (401 if is_covered else 200)
    assert (await nobody.post("/v1/threads")).status_code == 401
    assert (await nobody.get("/v1/ok")).status_code == 200
    assert (
        (await ann.get("/v1/hello")).status_code
        == (await ann.post("/v1/threads")).status_code
        == 200
    )
