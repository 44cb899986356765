import base64
import json
import random
from uuid import UUID

import pytest
from pydantic import BaseModel
from temporalio.contrib.pydantic import pydantic_data_converter

from stepstore._util.text import escape_id
from tests.support.agents import Job, chain, chat, chat_graph, run_agent
from tests.support.commands import stepstore_command
from tests.support.servers import appears_in, eventually

SAME = object()
VALUES = {
    "nul": ({"a\x00b": "a\x00b"}, {"a␀b": "a␀b"}),
    "spelled nul": ("\\u0000", SAME),
    "surrogate": ("\ud83d", "\ufffd"),
    "not finite": ([float("nan"), float("inf"), -float("inf")], ["NaN", "Infinity", "-Infinity"]),
    "huge integer": (10**40, SAME),
    "floats": ([1e22, -0.0, 1.0, 1e-7], SAME),
}


async def odd(state):
    return {"messages": [VALUES[state["salt"]][0]]}


@pytest.mark.parametrize("name", VALUES)
async def test_the_exact_value_reads_back_and_only_the_copy_is_cleaned(client, store, sql, name):
    value, copy = VALUES[name]
    await run_agent(client, chain(odd), chat(1, 1, salt=name))

    (step,) = await store.history.steps("run")
    assert (step.status, step.attempt) == ("completed", 1)
    assert json.dumps(await store.history.delta(step)) == json.dumps({"messages": [value]})
    assert await sql("SELECT delta, delta_complete FROM stepstore.steps") == [
        {"delta": {"messages": [value if copy is SAME else copy]}, "delta_complete": copy is SAME}
    ]


class Update(BaseModel):
    messages: list[str]


async def model(state):
    return Update(messages=["model"])


async def binary(state):
    return {"messages": [b"bytes"]}


async def test_models_and_bytes_give_one_row_each(store, connect, sql):
    client = await connect(store, data_converter=pydantic_data_converter)
    await run_agent(client, chain(model, binary), Job({"messages": []}))

    assert await sql.column("SELECT delta FROM stepstore.steps ORDER BY step") == [
        {"messages": ["model"]},
        {"messages": ["bytes"]},
    ]


IMAGE = base64.b64encode(random.Random(0).randbytes(3_750_000)).decode()


async def look(state):
    return {"messages": [{"image": IMAGE}]}


async def test_5_mb_of_base64_is_stored_once_and_its_row_stays_small(client, store, sql):
    await run_agent(client, chain(look, binary), Job({"messages": []}))

    step = await store.history.step("run", 1)
    assert await store.history.delta(step) == {"messages": [{"image": IMAGE}]}
    assert not step.delta_complete
    assert len(json.dumps(step.delta)) < 2000
    assert await sql.value("SELECT stored_bytes FROM stepstore.storage_usage") < 4_000_000


async def test_odd_thread_ids_are_found_again(client, store, database_url):
    threads = [
        "x" * 5000,
        42,
        UUID(int=7),
        "a/b%20'c\"🙂",
        "a\x00b",
        "a\\x00b",
        "\ud83d",
        "\x1b[31m",
    ]
    for number, thread in enumerate(threads):
        await run_agent(client, chat_graph(), chat(1, 10, str(number), thread=thread), f"w{number}")

    assert {each.session_id for each in await store.history.sessions()} == set(map(str, threads))
    listing = (await stepstore_command(database_url, "sessions")).out
    assert "\x1b" not in listing
    for number, thread in enumerate(threads):
        listed = escape_id(str(thread))
        assert f"\n{listed} " in listing
        assert await store.history.resolve(listed) == str(thread)
        assert [step.workflow_id for step in await store.history.steps(thread)] == [f"w{number}"]
    shown = await stepstore_command(database_url, "show", escape_id("a\x00b"), "--json")
    assert [step["workflow_id"] for step in json.loads(shown.out)] == ["w4"]


async def patient(state):
    return {"messages": [{"name": "Ada Example", "ward": 3}]}


def without_names(delta):
    for message in delta["messages"]:
        del message["name"]
    return delta


async def test_redaction_edits_only_the_copy_and_binds_other_processes(open_store, connect, sql):
    store = await open_store(redact=without_names)
    result = await run_agent(await connect(store), chain(patient), Job({"messages": []}))
    await run_agent(await connect(), chain(patient), Job({"messages": []}), "unrecorded")
    cron_job = await open_store()

    async def filled_in():
        return (await cron_job.reconcile()).corrected

    await eventually(filled_in)

    (step,) = await store.history.steps("run")
    assert (step.delta, step.delta_complete) == ({"messages": [{"ward": 3}]}, False)
    assert await store.history.delta(step) == result
    assert not appears_in(
        json.dumps(await sql.column("SELECT delta FROM stepstore.steps")).encode(), "Ada"
    )
