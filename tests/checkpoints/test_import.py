"""Importing threads that the real AsyncPostgresSaver wrote."""

import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from stepstore.errors import ConfigurationError
from tests.checkpoints import scenarios
from tests.checkpoints.scenarios import Log, ask_left, count, count_again, forget_oldest, reply
from tests.checkpoints.workflows import thread
from tests.support.agents import Job, chain, chat, chat_graph, run_agent
from tests.support.servers import Sql

T = thread("t")


@pytest.fixture
async def source_url(new_database):
    return await new_database("template0")


@pytest.fixture
async def source(source_url):
    async with AsyncPostgresSaver.from_conn_string(source_url) as saver:
        await saver.setup()
        yield saver


def asking():
    return chain(count, ask_left, state=Log)


async def test_every_thread_has_the_same_history(store, source, source_url):
    graphs = scenarios.plugin_options()["graphs"]
    graphs["messages"] = chain(reply, forget_oldest, state=MessagesState)
    graphs["subgraph"] = StateGraph(Log).add_node("child", graphs.pop("child").compile())
    graphs["subgraph"].add_edge(START, "child")
    for name, builder in graphs.items():
        await scenarios.SCRIPTS[name](builder.compile(checkpointer=source), thread(name))
    admin = Sql(source_url)
    database = source_url.rpartition("/")[2]
    await admin(f"ALTER DATABASE {database} SET default_transaction_read_only = on")

    report = await store.import_checkpoints(source_url)

    total = await admin.value("SELECT count(*) FROM checkpoints")
    assert (report.threads, report.checkpoints, report.skipped) == (len(graphs), total, {})
    for name, builder in graphs.items():
        found, expected = [
            (
                await scenarios.history_of(builder.compile(checkpointer=saver), thread(name)),
                await scenarios.checkpoints_of(saver, thread(name)),
            )
            for saver in (store.checkpointer(), source)
        ]
        assert found == expected, name
    assert [step.node for step in await store.history.steps("send")] == [*["square"] * 4, "count"]
    state = await graphs["messages"].compile(checkpointer=source).aget_state(thread("messages"))
    kept = [message.id for message in state.values["messages"]]
    listed = [message.message_id for message in await store.history.messages("messages")]
    assert listed[-len(kept) :] == kept
    assert len(set(listed)) == len(listed) > len(kept)


async def test_a_pending_interrupt_resumes(store, client, source, source_url):
    for name in ("plain", "workflow"):
        paused = await asking().compile(checkpointer=source).ainvoke({"log": []}, thread(name))
        if name == "plain":
            answer = Command(resume={paused["__interrupt__"][0].id: "yes"})
    await store.import_checkpoints(source_url)
    assert (await store.history.session("plain")).status == "waiting"
    app = asking().compile(checkpointer=store.checkpointer())
    job = Job(None, "workflow", "workflow", resumes=["yes"])
    assert await app.ainvoke(answer, thread("plain")) == {"log": ["count 0", "left yes"]}
    assert await run_agent(client, asking(), job) == {"log": ["count 0", "left yes"]}


async def test_it_can_be_stopped_and_run_again(store, open_store, source, source_url):
    app = chat_graph().compile(checkpointer=source)
    await app.ainvoke(chat(20, 20_000).input, T)
    lines = []

    def stop_soon(line):
        lines.append(line)
        if len(lines) == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await store.import_checkpoints(source_url, progress=stop_soon)
    assert lines[-1] == "0 threads, 5 checkpoints"
    report = await (await open_store()).import_checkpoints(source_url)
    assert (report.already_there, report.checkpoints) == (5, 17)
    assert 0 < report.bytes_after < report.bytes_before / 4
    assert (await store.import_checkpoints(source_url)).checkpoints == 0
    copy = await scenarios.checkpoints_of(store.checkpointer(), T)
    assert copy == await scenarios.checkpoints_of(source, T)
    assert len(await store.history.steps("t")) == 20


async def test_a_second_run_takes_what_the_source_wrote_since(store, source, source_url):
    app = asking().compile(checkpointer=source)
    await app.ainvoke({"log": []}, T)
    await store.import_checkpoints(source_url)
    await app.ainvoke(Command(resume="yes"), T)
    await store.import_checkpoints(source_url)
    copy = asking().compile(checkpointer=store.checkpointer())
    assert await scenarios.history_of(copy, T) == await scenarios.history_of(app, T)
    assert (await store.history.session("t")).status == "completed"


class Opaque:
    pass


async def test_a_pickled_thread_is_skipped_with_its_reason(store, source, source_url):
    source.serde = JsonPlusSerializer(pickle_fallback=True)
    app = chain(count_again, state=Log).compile(checkpointer=source)
    await app.ainvoke({"log": ["fine"]}, thread("pickled"))
    await app.ainvoke({"log": [Opaque()]}, thread("pickled"))
    await app.ainvoke({"log": []}, T)
    report = await store.import_checkpoints(source_url)
    assert report.threads == 1
    assert list(report.skipped) == ["pickled"]
    assert "'pickle'" in report.skipped["pickled"]
    # A partly copied thread would look whole, and be continued from an old state.
    assert await store.checkpointer().aget_tuple(thread("pickled")) is None


async def test_a_thread_with_an_oversized_value_is_skipped_whole(open_store, source, source_url):
    store = await open_store(max_payload_size=50_000)
    app = chain(count_again, state=Log).compile(checkpointer=source)
    for text in ("fine", "x" * 60_000):
        await app.ainvoke({"log": [text]}, T)
    report = await store.import_checkpoints(source_url)
    assert "max_payload_size" in report.skipped["t"]
    assert await store.checkpointer().aget_tuple(T) is None


async def test_a_database_without_the_tables_names_the_fix(store, source_url):
    with pytest.raises(ConfigurationError, match="no AsyncPostgresSaver tables"):
        await store.import_checkpoints(source_url)
