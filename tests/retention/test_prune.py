import asyncio
from dataclasses import replace

import pytest

from stepstore.errors import ConfigurationError
from tests.retention.support import backdate, blob_ids, save, saved, session_ids, sweep, talk
from tests.support.agents import Agent, chain, chat, chat_graph, prose, run_agent, serving
from tests.support.servers import appears_in, eventually

TEXT = prose("prune", 10_000)
gates = {}


async def wait(state):
    await gates["finish"].wait()
    return {}


async def test_only_idle_sessions_expire(store, sql):
    await save(store, "idle", TEXT)
    head = await save(store, "resumed", TEXT)
    await backdate(sql)
    await save(store, "resumed", "again", head)
    await save(store, "fresh", TEXT)

    plan = await store.prune(older_than="P90D")
    assert (plan.examples, plan.checkpoints, plan.kept_active) == (["idle"], 1, 2)
    assert plan.bytes > 0
    assert await session_ids(sql) == ["fresh", "idle", "resumed"]
    assert await store.prune(older_than="90d", apply=True) == replace(plan, applied=True)
    assert await session_ids(sql) == ["fresh", "resumed"]
    assert await saved(store, "idle") == []


async def test_a_session_with_an_open_run_stays(client, store, sql):
    finish = gates["finish"] = asyncio.Event()
    async with serving(client, chain(wait)) as queue:
        run = await client.start_workflow(Agent.run, chat(1, 1), id="open", task_queue=queue)
        await eventually(lambda: sql("SELECT 1 FROM stepstore.steps"))
        plan = await store.prune(older_than="0s", apply=True)
        finish.set()
        await run.result()
    assert (plan.sessions, plan.kept_open) == (0, 1)
    assert (await store.prune(older_than="0s", apply=True)).steps == 1
    assert (await store.reconcile(everything=True)).failures == {}
    assert await session_ids(sql) == []


async def test_limited_to_a_namespace_or_a_graph(store, sql):
    for graph, namespace in (("a", "east"), ("b", "east"), ("a", "west")):
        await talk(store, f"{graph}-{namespace}", namespace=namespace, graph=graph)
    plan = await store.prune(older_than="0s", namespace="east", graph="a", apply=True)
    assert (plan.examples, plan.kept_other_graph) == (["a-east"], 1)
    await store.prune(older_than="0s", namespace="west", apply=True)
    assert await session_ids(sql) == ["b-east"]


async def test_only_the_current_namespace_unless_all_are_asked_for(store, sql):
    assert (await store.prune(older_than="0s")).namespaces == []
    for namespace in ("production", "testing"):
        await save(store, namespace, "text", namespace=namespace)
    with pytest.raises(ConfigurationError, match="no namespace 'default', only 'production'"):
        await store.prune(older_than="0s", apply=True)
    await save(store, "here", "text")
    assert (await store.prune(older_than="0s", apply=True)).namespaces == ["default"]
    assert await session_ids(sql) == ["production", "testing"]
    plan = await store.prune(older_than="0s", all_namespaces=True, apply=True)
    assert (plan.namespaces, plan.sessions) == (["default", "production", "testing"], 2)


async def test_keeps_the_last_checkpoints(store, open_store, sql):
    texts, head = [prose(number, 6000) for number in range(5)], None
    for text in texts:
        head = await save(store, "thread", text, head)
    before = await blob_ids(sql)
    assert (await store.prune(older_than="0s", keep_checkpoints=2, apply=True)).checkpoints == 3
    assert (await store.prune(older_than="0s", keep_checkpoints=2, apply=True)).sessions == 0
    await sweep(store)
    assert await blob_ids(sql) < before
    assert await saved(await open_store(), "thread") == texts[-2:]


async def test_drops_content_and_keeps_timings(client, store, sql):
    result = await run_agent(client, chat_graph(), chat(2, 200, thread="t", saver="workflow"))
    secret = result["messages"][0]["content"][:60]
    timings = "SELECT node, step, status, started_at, ended_at FROM stepstore.steps ORDER BY step"
    before = await sql(timings)
    assert appears_in(sql.dump(), secret)

    assert (await store.prune(older_than="0s", content_only=True, apply=True)).steps == 2
    await sweep(store)
    await store.reconcile(everything=True)
    assert await sql(timings) == before
    assert not appears_in(sql.dump(), secret)
    assert not await blob_ids(sql)
    assert (await store.prune(older_than="0s", content_only=True)).sessions == 0


@pytest.mark.parametrize("swept", [False, True])
async def test_a_thread_used_after_its_prune_is_a_session_again(store, open_store, sql, swept):
    await save(store, "thread", TEXT)
    other = await open_store()
    await other.prune(older_than="0s", apply=True)
    await sweep(other, 3 * swept)
    await save(store, "thread", TEXT)
    assert await saved(other, "thread") == [TEXT]
    assert await session_ids(sql) == ["thread"]


async def test_a_write_that_gets_in_first_saves_its_session(store, barrier_before):
    head = await save(store, "thread", TEXT)
    barrier = barrier_before("BIGINT FOR UPDATE")
    pruning = await barrier.behind(store.prune(older_than="0s", apply=True))
    await save(store, "thread", "late", head)
    barrier.opened.set()
    assert (await pruning).kept_active == 1
    assert await saved(store, "thread") == [TEXT, "late"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"older_than": "90"}, "has no unit"),
        ({"keep_checkpoints": 0}, "must be from 1"),
        ({"namespace": "misspelt"}, "no namespace 'misspelt'"),
        ({"graph": ""}, "is empty"),
    ],
)
async def test_a_bad_policy_deletes_nothing(store, options, why):
    await save(store, "thread", "text")
    with pytest.raises(ConfigurationError, match=why):
        await store.prune(**{"older_than": "0s"} | options, apply=True)
    assert await saved(store, "thread") == ["text"]


async def test_content_goes_also_where_no_step_has_any(store, sql):
    app = chat_graph().compile(checkpointer=store.checkpointer(), interrupt_before=["talk"])
    await app.ainvoke({"messages": ["private"]}, {"configurable": {"thread_id": "t"}})
    await backdate(sql)
    policy = {"content_only": True, "keep_checkpoints": 5, "include_waiting": True}
    for pruned in (1, 0):
        assert (await store.prune(older_than="90d", apply=True, **policy)).sessions == pruned
    assert "private" not in str(await sql("SELECT * FROM stepstore._attempt"))
