import asyncio
import json
import os
import sys
from functools import partial

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from stepstore._util.settings import MAINTENANCE
from stepstore.cli import app
from tests.retention.support import (
    blob_ids,
    put,
    reference,
    save,
    saved,
    session_ids,
    start_holding,
    sweep,
    talk,
)
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command
from tests.support.servers import eventually

TEXT = prose("commands", 10_000)


@pytest.fixture
def run(database_url, namespace):
    return partial(stepstore_command, database_url)


def failed_with(finished, message):
    assert finished.code == 1
    assert message in finished.err and "Traceback" not in finished.err


async def test_gc_prints_its_plan_and_deletes_only_when_told(run, client, store, sql):
    garbage = await put(store, TEXT)
    await start_holding(client, "holder", reference(await put(store, "claimed", "holder")))
    await sweep(store, 1)
    failed_with(await run("gc", "--grace", "0", "--apply"), "has no unit")
    plan = (await run("gc", "--grace", "0s")).out
    assert "Would delete 1 blob (" in plan and "that Temporal holds claims on" in plan
    assert garbage["blob"] in await blob_ids(sql)
    done = json.loads((await run("gc", "--grace", "0s", "--apply", "--json")).out)
    assert (done["applied"], done["deleted"]["count"], done["claimed"]["count"]) == (True, 1, 1)


async def test_hold_prune_and_erase(run, store, sql):
    for thread in ("two\nlines", "other"):
        await save(store, thread, TEXT)
    await talk(store, "expired", graph="expired")
    assert (await run("hold", r"two\nlines", "--reason", "audit")).code == 0
    assert r"two\nlines" in (await run("hold", "--list")).out
    failed_with(await run("erase", r"two\nlines", "other", "--apply"), "is held")
    failed_with(await run("erase", "unknown", "--apply"), "There is no session unknown")
    failed_with(await run("hold", "other", "--list"), "Write one of")
    plan = (await run("prune", "--older-than", "0s")).out
    assert "Would prune 2 sessions" in plan and "1 session on hold" in plan
    assert await saved(store, "other") == [TEXT]

    await run("prune", "--older-than", "0s", "--graph", "expired", "--apply")
    assert await session_ids(sql) == ["other", "two\nlines"]
    await run("hold", r"two\nlines", "--release")
    assert "2 checkpoints" in (await run("erase", r"two\nlines", "other", "--apply")).out
    assert await session_ids(sql) == []


async def test_prune_names_its_namespaces_and_stays_in_them(run, store, sql):
    for namespace in ("production", "staging"):
        await save(store, namespace, "text", namespace=namespace)
    prune = partial(run, "prune", "--older-than", "0s", TEMPORAL_NAMESPACE="staging")
    plan = await prune("--all-namespaces", "--include-waiting")
    assert "2 sessions in namespaces production, staging:" in plan.out
    assert "1 session in namespace staging:" in (await prune("--apply")).out
    failed_with(await run("erase", "production", "-n", "", "--apply"), "namespace is empty")
    assert await session_ids(sql) == ["production"]


async def test_rekey_and_verify(run, open_store, sql):
    codec = {"STEPSTORE_DATA_CONVERTER": "tests.support.codecs:ENCRYPTING"}
    await save(await open_store(data_converter=ENCRYPTING), "thread", TEXT)
    await save(await open_store(), "thread", TEXT, namespace="plain")
    report = (await run("rekey", **codec)).out
    assert "Encoded 1 key" in report and "for want of a codec: namespace plain" in report
    assert (await run("verify", "--deep", **codec)).code == 0
    await sql("UPDATE stepstore._blob SET body = 'damaged'")
    damaged = await run("verify", "--deep", **codec)
    assert damaged.code == 1
    assert "Sessions affected:\n  thread" in damaged.out


async def test_worker_and_schedule_need_no_arguments(run, database_url, connect, sql):
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "stepstore", "worker"),
        env=os.environ | {"STEPSTORE_DATABASE_URL": database_url},
    )
    try:
        assert "Created schedule" in (await run("schedule")).out
        await (await connect()).get_schedule_handle(MAINTENANCE).trigger()
        swept = "SELECT 1 FROM stepstore.retention_log WHERE action = 'gc' AND outcome = 'done'"
        await eventually(lambda: sql(swept))
    finally:
        worker.terminate()
        code = await worker.wait()
    assert code == 0
    assert json.loads((await run("schedule", "--delete", "--json")).out)["outcome"] == "deleted"
    failed_with(await run("schedule", "--delete"), "There is no schedule")


def test_every_command_names_a_required_argument_that_is_missing():
    commands = get_command(app).commands
    names = [name for name, each in commands.items() if any(p.required for p in each.params)]
    assert {"prune", "import-checkpoints"} <= set(names)
    for name in names:
        result = CliRunner().invoke(app, [name])
        assert (result.exit_code, "Missing" in result.output) == (2, True), name
