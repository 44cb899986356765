from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.converter import DataConverter, WithSerializationContext
from temporalio.exceptions import ApplicationError

from stepstore.errors import ConfigurationError, StepstoreError
from tests.retention.support import save, saved, sweep
from tests.support.agents import IN_WORKFLOW, Job, chain, chat, chat_graph, prose, run_agent
from tests.support.codecs import ENCRYPTING, AesCodec
from tests.support.servers import appears_in

TEXTS = [prose("rekey", size) for size in (8000, 9000, 10_000)]


def keys(*names):
    return {"data_converter": DataConverter(payload_codec=AesCodec(*names))}


async def test_the_old_key_can_be_retired(open_store, sql, in_s3, objects):
    settings = in_s3 | {"s3_threshold": 1500}
    old, head = await open_store(**settings, **keys("old")), None
    for text in TEXTS:
        head = await save(old, "thread", text, head)
    before = objects()
    new = await open_store(**settings, **keys("new"))
    assert not (await new.verify(deep=True)).ok
    with pytest.raises(StepstoreError, match="has the key that wrote it"):
        await new.rekey()

    report = await (await open_store(**settings, **keys("new", "old"))).rekey()
    blobs = await sql.value("SELECT count(*) FROM stepstore._blob")
    assert (report.keys, report.bodies, report.failures) == (1, blobs, {})
    assert blobs > len(objects()) == len(before) > 0
    assert not set(before) & set(objects())
    assert await saved(new, "thread") == TEXTS
    assert (await new.verify(deep=True)).ok


@pytest.mark.parametrize("stored_in", ["default", "other"])
@pytest.mark.parametrize("settings", [{}, {"plain_delta": False}], ids=["default", "no copies"])
async def test_needs_a_codec(open_store, settings, stored_in):
    await save(await open_store(**keys("old")), "thread", "text", namespace=stored_in)
    store = await open_store(**settings)
    with pytest.raises(ConfigurationError, match="STEPSTORE_DATA_CONVERTER"):
        await store.rekey()


SECRET = "patient-has-gout"


async def small(state):
    return {"messages": [{"role": "assistant", "content": SECRET, "score": 1.5, "none": None}]}


async def large(state):
    return {"messages": [AIMessage(SECRET + prose("large", 20_000), id="large")]}


async def in_workflow(state):
    return {"salt": SECRET}


async def flaky(state):
    if activity.info().attempt == 1:
        raise ValueError(f"first: {SECRET}")
    return {"salt": f"again {SECRET}"}


async def failing(state):
    raise ApplicationError(SECRET, type="Refusal", non_retryable=True)


@pytest.fixture
async def plain_steps(store, client):
    """Stores steps of every kind with no codec, and returns a reader of their exact values."""
    agent = chain(small, large, (in_workflow, IN_WORKFLOW), flaky, failing)
    with suppress(WorkflowFailureError):
        await run_agent(client, agent, Job({"messages": []}, thread="flow", saver="workflow"))
    await store.reconcile(client)
    app = chain(small, large, failing).compile(checkpointer=store.checkpointer())
    config = {"configurable": {"thread_id": "graph"}}
    with suppress(ApplicationError):
        await app.ainvoke({"messages": []}, config)
    await app.aupdate_state(config, {"salt": SECRET}, as_node="small")

    async def read(reader):
        history = reader.history
        return [
            (
                step.kind,
                await history.delta(step),
                await history.error(step),
                await history.interrupts(step),
                [attempt.error for attempt in await history.attempts(step)],
            )
            async for step in history.stream()
        ]

    assert len({kind for kind, *_ in await read(store)}) == 4
    return read


async def plain_content(store):
    return next(check for check in await store.doctor() if check.name == "plain content")


async def test_a_codec_that_is_added_later_comes_to_cover_everything(
    plain_steps, store, open_store, sql
):
    with suppress(ApplicationError):
        app = chain(failing).compile(checkpointer=store.checkpointer())
        await app.ainvoke({"messages": []}, {"configurable": {"thread_id": "failed"}})
    before = await plain_steps(store)
    copies = await sql.value(
        "SELECT count(*) FROM stepstore._attempt a WHERE strpos(a::text, $1) > 0", SECRET
    )
    encrypting = await open_store(data_converter=ENCRYPTING)
    check = await plain_content(encrypting)
    assert check.status == "failed"
    errors = await sql.value(
        "SELECT count(*) FROM (SELECT error FROM stepstore._run UNION ALL "
        "SELECT error FROM stepstore._thread) ended WHERE strpos(error, $1) > 0",
        SECRET,
    )
    assert errors == 2, "That of a run, and that of a thread."
    assert f" {copies + errors} copies" in check.detail

    assert (await encrypting.rekey()).copies == copies

    assert not appears_in(sql.dump(), SECRET)
    assert await sql.value("SELECT bool_and(encoded) FROM stepstore._blob")
    assert "Refusal" in await sql.column("SELECT error FROM stepstore.steps")
    await sweep(encrypting)
    cold = await open_store(data_converter=ENCRYPTING)
    assert await plain_steps(cold) == before
    assert (await plain_content(cold)).status == "ok"
    assert (await cold.verify(deep=True)).ok
    assert (await cold.rekey()).copies == 0
    with pytest.raises(ConfigurationError, match="this process has none"):
        await save(await open_store(), "thread", "text")


async def test_plain_delta_keeps_the_copies(store, client, open_store, sql):
    await run_agent(client, chain(small), Job({"messages": []}))
    keeping = await open_store(data_converter=ENCRYPTING, plain_delta=True)
    assert (await plain_content(keeping)).status == "failed"
    assert (await keeping.rekey()).copies == 0
    assert await sql.value("SELECT delta FROM stepstore.steps") == await small({})
    assert (await plain_content(keeping)).detail == "1 copies, which `plain_delta` keeps"


async def test_redact_that_is_added_later_reaches_earlier_steps(
    plain_steps, store, open_store, sql
):
    before = await plain_steps(store)
    redacting = await open_store(redact=lambda delta: {"keys": sorted(delta)})

    assert (await redacting.rekey()).copies > 0

    assert SECRET not in str(await sql("SELECT delta, error FROM stepstore._attempt"))
    assert {"keys": ["salt"]} in await sql.column("SELECT delta FROM stepstore.steps")
    assert await plain_steps(await open_store()) == before
    assert (await redacting.rekey()).copies == 0


async def test_a_namespace_without_a_codec_is_left_until_it_is_named(store, open_store):
    await save(store, "thread", "text")
    encrypting = await open_store(data_converter=ENCRYPTING)
    await save(encrypting, "thread", "text", namespace="other")

    assert (await encrypting.rekey()).plain_namespaces == ["default"]
    assert await saved(await open_store(), "thread") == ["text"]

    await encrypting.update_namespace(codec=True)
    assert (await encrypting.rekey()).keys == 2


class RotatingContextCodec(AesCodec, WithSerializationContext):
    def with_context(self, context):
        return AesCodec(*(f"{key}/{context.workflow_id}" for key in self.keys))


async def test_verify_shows_that_a_context_codecs_old_key_is_still_needed(open_store, connect):
    def having(*names):
        return open_store(data_converter=DataConverter(payload_codec=RotatingContextCodec(*names)))

    await run_agent(await connect(await having("old")), chat_graph(), chat(1, 10))
    both = await having("new", "old")
    await both.rekey()

    assert (await both.verify(deep=True)).ok
    report = await (await having("new")).verify(deep=True)
    assert report.sessions == ["run"]
    assert all("needs a key" in problem for problem in report.problems.values())
