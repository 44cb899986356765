"""`store.remote`: runs that outlive their callers, and their streams."""

import asyncio
import itertools
from contextlib import aclosing
from datetime import timedelta

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, StateUpdate, interrupt
from temporalio import activity

import stepstore
from stepstore.errors import (
    ChunksExpiredError,
    ConfigurationError,
    NotFoundError,
    ThreadBusyError,
    UnavailableError,
)
from stepstore.graphs.queue import RunQueue
from stepstore.graphs.runner.run_writer import RunWriter
from stepstore.graphs.workflow import follower, remote_workflow
from stepstore.storage_driver.writer import BlobWriter
from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.support import THREAD, collect, events, repeating
from tests.infrastructure.conftest import home, pooled_url  # noqa: F401
from tests.retention.support import listed
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in

WORDS = [f"word{number}" for number in range(100)]


def gated(gate):
    async def talk(state, writer):
        writer("before")
        await gate.wait()
        writer("after")
        return {"log": ["talked"]}

    return chain(a=says("a"), talk=talk)


async def test_a_run_outlives_its_caller_and_a_reader_goes_on_from_its_cursor(
    serve, open_store, connect
):
    gate, modes = asyncio.Event(), ["updates", "custom"]
    other = await open_store()
    elsewhere = other.remote("app", await connect(other), task_queue="graphs")
    async with serve(gated(gate)) as served:
        with pytest.raises(NotFoundError, match="no run"):
            await elsewhere.join(THREAD)
        async with aclosing(served.remote().astream(EMPTY, THREAD, stream_mode=modes)) as chunks:
            first = [await anext(chunks), await anext(chunks)]
        assert first == [("updates", {"a": {"log": ["a"]}}), ("custom", "before")]
        for call in (elsewhere.ainvoke(EMPTY, THREAD), elsewhere.aupdate_state(THREAD, EMPTY)):
            with pytest.raises(ThreadBusyError, match="join"):
                await call
        assert (await elsewhere.aget_state(THREAD)).next == ("talk",)
        with pytest.raises(ConfigurationError, match="does not stream values"):
            await collect(elsewhere.join(THREAD, stream_mode="values"))
        gate.set()
        rest = await collect(elsewhere.join(THREAD, after=chunks.cursor))
        assert rest == [("custom", "after"), ("updates", {"talk": {"log": ["talked"]}})]
        assert await collect(elsewhere.join(THREAD)) == first + rest
        assert await collect(elsewhere.join(THREAD, stream_mode="custom")) == ["before", "after"]
        assert await elsewhere.join(THREAD) == {"log": ["a", "talked"]}

        await collect(elsewhere.astream(EMPTY, THREAD))
        assert await collect(elsewhere.join(THREAD, after=chunks.cursor)) == rest
        state = await elsewhere.ainvoke(EMPTY, THREAD)
        assert await collect(elsewhere.join(THREAD)) == [state]


async def test_awaiting_a_stream_while_it_is_read_starts_one_run(serve):
    async with serve(chain(a=says("a"))) as served:
        chunks = served.remote().astream(EMPTY, THREAD)
        update = {"log": ["a"]}
        assert await asyncio.gather(collect(chunks), chunks) == [[{"a": update}], update]


@pytest.mark.parametrize(("mode", "version"), [("updates", "v1"), ("values", "v2")])
async def test_an_answer_waits_for_the_end_of_the_run_that_asked(serve, monkeypatch, mode, version):
    gate = asyncio.Event()

    async def slow(state):
        await gate.wait()
        return {"log": ["slow"]}

    async def open_the_gate(*arguments, submit=RunQueue.submit, **options):
        run = await submit(*arguments, **options)
        if not run.has_turn:
            gate.set()
        return run

    monkeypatch.setattr(RunQueue, "submit", open_the_gate)
    graph = side_by_side(ask=lambda state: {"log": [interrupt("sure?")]}, slow=slow)
    async with serve(graph) as served:
        app = served.remote()
        async with aclosing(
            app.astream(EMPTY, THREAD, stream_mode=mode, version=version)
        ) as chunks:
            while "sure?" not in repr(await anext(chunks)):
                pass
        assert await app.ainvoke(Command(resume="yes"), THREAD) == {"log": ["yes", "slow"]}


@pytest.mark.parametrize("activity_per", ["node", "run"])
async def test_later_turns_see_every_kind_of_change_to_old_messages(serve, activity_per):
    class State(MessagesState):
        flags: list

    def change(state):
        old, how = state["messages"], state["messages"][-1].text
        if how == "in place":
            old[0].content += "!"
            old[1].additional_kwargs["seen"] = len(old)
        edits = {
            "replace": [AIMessage("edited", id=old[1].id)] if old[1:] else [],
            "remove": [RemoveMessage(old[0].id)],
        }
        flags = [True if how == "replace" else each for each in state.get("flags", ())]
        reply = AIMessage(f"{[each.text for each in old]} {flags}"[:200], id=f"a{len(flags)}")
        return {"messages": [*edits.get(how, ()), reply], "flags": [*flags, 1]}

    builder = chain(State, change=change)
    plain = builder.compile(checkpointer=InMemorySaver())
    async with serve(builder.compile(), activity_per=activity_per) as served:
        for turn, how in enumerate(["a", "b", "in place", "c", "replace", *"defg", "remove", "h"]):
            for app in (plain, remote := served.remote()):
                await app.ainvoke({"messages": [HumanMessage(how, id=f"q{turn}")]}, THREAD)
            expected = (await plain.aget_state(THREAD)).values
            assert repr((await remote.aget_state(THREAD)).values) == repr(expected)


async def test_interrupts_are_listed_in_the_order_of_their_tasks(serve):
    gate = asyncio.Event()

    async def first(state):
        await gate.wait()
        interrupt("first")

    async with serve(side_by_side(a=first, b=lambda state: interrupt("second"))) as served:
        chunks = served.remote().astream(EMPTY, THREAD)
        async for _ in chunks:
            gate.set()
        assert [each.value for each in (await chunks)["__interrupt__"]] == ["first", "second"]


async def test_a_reply_of_200_tokens_adds_no_events_and_resumes_at_any_token(serve):
    model = GenericFakeChatModel(messages=itertools.repeat(" ".join(WORDS) + " "))
    graph = chain(MessagesState, reply=lambda state: {"messages": model.invoke(state["messages"])})
    async with serve(graph) as served:
        app = served.remote()
        chunks = app.astream({"messages": "hi"}, THREAD, stream_mode="messages")
        tokens = {}
        async for token, _ in chunks:
            tokens[chunks.cursor] = token.content
        assert "".join(tokens.values()).split() == WORDS and len(tokens) >= 200
        assert len((await served.history()).events) < 40
        for count in (1, 77, len(tokens)):
            rest = await collect(app.join(THREAD, after=list(tokens)[count - 1]))
            assert [token.content for token, _ in rest] == list(tokens.values())[count:]


async def test_a_reader_can_tell_a_retry_and_never_hears_the_lost_attempt_again(serve):
    model = GenericFakeChatModel(messages=itertools.repeat("hello"))
    retried, heard = asyncio.Event(), asyncio.Event()

    async def reply(state, writer):
        attempt = activity.info().attempt
        await model.ainvoke("hi")
        if attempt == 1:  # Temporal gives up on it, but it goes on.
            while not retried.is_set():
                await asyncio.gather(retried.wait(), return_exceptions=True)
            writer("late")
            await asyncio.sleep(0.5)
            heard.set()
        elif attempt == 2:
            await asyncio.sleep(0.3)
            retried.set()
            raise ConnectionError
        await heard.wait()

    async def stubborn(state, writer):
        task = asyncio.ensure_future(reply(state, writer))
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                continue
        task.result()

    graph = chain(reply=(stubborn, {"retry_policy": RetryPolicy(0.01, jitter=False)}))
    async with serve(graph, options={"start_to_close_timeout": timedelta(seconds=2)}) as served:
        modes = ["messages", "custom", "retries"]
        chunks = await collect(served.remote().astream(EMPTY, THREAD, stream_mode=modes))
    assert [mode for mode, _ in chunks] == ["messages", *["retries", "messages"] * 2]
    assert [data[1].get("stepstore_attempt") for _, data in chunks[::2]] == [None, 2, 3]
    task = chunks[0][1][1]["langgraph_checkpoint_ns"]
    assert [data for _, data in chunks[1::2]] == [
        {"node": "reply", "task": task, "attempt": attempt} for attempt in (2, 3)
    ]


@pytest.mark.parametrize("activity_per", ["node", "run"])
async def test_a_statement_that_is_sent_again_stores_nothing_twice(
    serve, monkeypatch, activity_per
):
    commit, lost = BlobWriter.commit, []

    async def lose_every_other_answer(self, drafts, work):
        await commit(self, drafts, work)
        task = asyncio.current_task()
        if drafts and activity.in_activity() and lost[-1:] != [task]:
            lost.append(task)
            raise stepstore.errors.UnavailableError("The answer was lost.")
        lost.append(None)

    def talks(state, writer):
        writer(len(state["log"]))
        return {"log": ["a"]}

    monkeypatch.setattr(BlobWriter, "commit", lose_every_other_answer)
    async with serve(repeating(talks, 3), activity_per=activity_per) as served:
        modes = ["values", "custom"]
        chunks = await collect(served.remote().astream(EMPTY, THREAD, stream_mode=modes))
    assert any(lost)
    sizes = [len(data["log"]) if mode == "values" else -data for mode, data in chunks]
    assert sizes == [0, 0, 1, -1, 2, -2, 3]
    assert [step.node for step in await served.store.history.steps("thread")] == ["step"] * 3


async def test_chunks_expire_and_gc_takes_them(serve, sql):
    gate = asyncio.Event()
    gate.set()
    async with serve(gated(gate)) as served:
        app, state = served.remote(keep_chunks="0s"), {"log": ["a", "talked"]}
        assert len(await collect(app.astream(EMPTY, THREAD, stream_mode="custom"))) == 2
        kept = {"configurable": {"thread_id": "kept"}}
        await collect(served.remote().astream(EMPTY, kept, stream_mode="custom"))
    late = app.join(THREAD)
    assert (await late, late.expired) == (state, True)
    assert await collect(app.join(THREAD, stream_mode="values")) == [state]
    with pytest.raises(ChunksExpiredError) as raised:
        await collect(app.join(THREAD))
    assert raised.value.state == state
    await served.store.reconcile(served.client)
    for _ in range(2):
        await served.store.gc(served.client, grace="0s", apply=True)
    assert await sql.value("SELECT count(*) FROM stepstore._stream") == 1
    assert await collect(app.join(kept)) == ["before", "after"]
    await served.store.checkpointer().adelete_thread("kept")
    assert await sql.value("SELECT count(*) FROM stepstore._stream_batch") == 0


async def test_chunks_pass_the_codec_and_a_pooler_and_go_with_erase(serve, pooled_url, sql):  # noqa: F811
    gate, settings = asyncio.Event(), {"url": pooled_url, "data_converter": ENCRYPTING}
    async with serve(gated(gate), settings=settings) as served:
        app = served.remote()
        chunks = app.astream({"log": ["a secret"]}, THREAD, stream_mode=["values", "custom"])
        async for chunk in chunks:
            if chunk == ("custom", "before"):
                gate.set()
        await app.aget_state(THREAD)
    assert chunk == ("values", {"log": ["a secret", "a", "talked"]})
    history = await served.history()
    for stored in (sql.dump(), b"".join(event.SerializeToString() for event in history.events)):
        assert not any(appears_in(stored, text) for text in ("a secret", "talked"))
    await listed(served.client, history.run_id)
    await served.store.erase("thread", served.client, delete_workflows=True, apply=True)
    for table in ("_blob", "_stream", "_stream_batch", "_input_value", "_run"):
        assert await sql.value(f"SELECT count(*) FROM stepstore.{table}") == 0, table
    assert not (await served.client.count_workflows()).count


async def test_a_wait_holds_no_workflow_and_survives_a_new_graph(serve):
    def ask(state):
        return {"log": [interrupt("ok?")]}

    async with serve(chain(a=says("a"), ask=ask)) as served:
        await served.remote().ainvoke(EMPTY, THREAD)
    assert events(await served.history(), "workflow_execution_completed")
    (session,) = await served.store.history.sessions()
    assert session.status == "waiting"
    async with serve(chain(first=says("new"), ask=ask, last=says("new"))) as served:
        state = await served.remote().ainvoke(Command(resume="yes"), THREAD)
    assert state == {"log": ["a", "yes", "new"]}


async def test_a_wide_fan_out_starts_a_few_at_a_time_and_continues_as_new(serve, monkeypatch, sql):
    monkeypatch.setattr(follower, "MOST_ACTIVITIES", 5)
    monkeypatch.setattr(remote_workflow, "_MOST_EVENTS", 60)
    ran = []
    builder = StateGraph(Log).add_node("work", lambda n: ran.append(n) or {"log": [n]})
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(30)])
    async with serve(builder) as served:
        app = served.remote()
        chunks = app.astream(EMPTY, THREAD)
        assert sorted([chunk["work"]["log"][0] async for chunk in chunks]) == list(range(30))
        assert await chunks == {"log": list(range(30))}
    assert sorted(ran) == list(range(30))
    assert await sql.value("SELECT count(*) FROM stepstore.runs") > 1


async def test_a_run_continues_as_new_inside_a_subgraph(serve, monkeypatch):
    def notes_its_run(state):
        return {"log": [activity.info().workflow_run_id]}

    monkeypatch.setattr(remote_workflow, "_MOST_EVENTS", 1)
    inner = chain(a=notes_its_run, b=notes_its_run)
    graphs = {str(saves): chain(inner=inner.compile(checkpointer=saves)) for saves in (None, False)}
    async with serve(**graphs) as served:
        for name in graphs:
            state = await served.remote(name).astream(EMPTY, stream_mode="messages", subgraphs=True)
            assert len(set(state["log"])) == 2, name


async def test_any_thread_id_has_a_workflow_of_its_own(serve):
    threads = ["a", "a/read/1", "x" * 2000, "nul\0", 7]
    async with serve(chain(a=says("a"))) as served:
        configs = [{"configurable": {"thread_id": each}} for each in threads]
        states = await asyncio.gather(*(served.remote().ainvoke(EMPTY, each) for each in configs))
        assert states == [{"log": ["a"]}] * len(threads)
    assert len(await served.store.history.sessions()) == len(threads)


@pytest.mark.parametrize("how", ["delete", "prune", "content"])
async def test_join_does_not_give_a_deleted_thread(serve, how):
    async with serve(chain(a=says("private"))) as served:
        app, store = served.remote(), served.store
        state = await app.ainvoke(EMPTY, THREAD)
        assert await app.join(THREAD) == state
        if how == "delete":
            await store.checkpointer().adelete_thread("thread")
        else:
            await store.reconcile()
            plan = await store.prune(older_than="0s", content_only=how == "content", apply=True)
            assert plan.sessions == 1
        with pytest.raises(NotFoundError):
            await app.join(THREAD)


async def test_a_bulk_update_that_is_lost_midway_is_applied_once(serve, sql, monkeypatch):
    commit, faults = RunWriter.commit, [UnavailableError("down")]

    async def fail_before_the_end(self, *args, **options):
        if options.get("outcome") and faults:
            raise faults.pop()
        await commit(self, *args, **options)

    monkeypatch.setattr(RunWriter, "commit", fail_before_the_end)
    async with serve(chain(a=says("a"), b=says("b"))) as served:
        app = served.remote()
        await app.abulk_update_state(THREAD, [[StateUpdate({"log": [n]}, n)] for n in "ab"])
        states = [each.values["log"] async for each in app.aget_state_history(THREAD)]
    assert not faults
    assert states == [["a", "b"], ["a"]]
    assert await sql.column("SELECT node FROM stepstore.steps ORDER BY node") == ["a", "b"]
