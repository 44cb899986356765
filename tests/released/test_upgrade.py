"""Upgrading from release 0.1, on the Postgres and the Temporal that it left."""

import asyncio
import gzip
import json
import os
import re
import sys
from pathlib import Path
from uuid import uuid4

import asyncpg
import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from stepstore import Stepstore, migrations
from stepstore.errors import RefusedError
from tests.infrastructure.usage import assert_round_trip
from tests.released import agents
from tests.released.reading import read_everything
from tests.released.samples import CONVERTERS, read_sample, run_psql
from tests.support.commands import ROOT, stepstore_command
from tests.support.servers import Sql, eventually

_RELATIONS = (
    "SELECT relname FROM pg_class "
    "WHERE relnamespace = 'stepstore'::regnamespace AND relkind IN ('r', 'v')"
)
_TURN = ["ann read 5000", "bo read 5000"]
_FINISHED = [*_TURN, "2 messages", "answer: yes", *_TURN, "4 messages", "answer: at last"]


async def public_columns(sql):
    rows = await sql(
        "SELECT table_name, array_agg(column_name::text ORDER BY ordinal_position) AS names "
        "FROM information_schema.columns "
        "WHERE table_schema = 'stepstore' AND left(table_name, 1) <> '_' GROUP BY table_name"
    )
    return {row["table_name"]: row["names"] for row in rows}


async def public_rows(sql, columns):
    found = {}
    for view, names in columns.items():
        # The lag grows with the clock, so only whether there is one is compared.
        listed = ", ".join(names).replace("reconcile_lag", "reconcile_lag IS NULL AS no_lag")
        found[view] = await sql(
            f"SELECT * FROM (SELECT {listed} FROM stepstore.{view}) v ORDER BY v"
        )
    return found


def dump(url):
    """Without pg_dump's random key."""
    return re.sub(rb"(?m)^\\(un)?restrict .*$", b"", Sql(url).dump())


@pytest.mark.parametrize("by_hand", [False, True])
async def test_the_views_keep_their_rows_and_a_users_view_survives(old_url, by_hand):
    sql = Sql(old_url)
    await sql("CREATE VIEW public.mine AS SELECT * FROM stepstore.steps WHERE attempt > 1")
    columns = await public_columns(sql)
    before = await public_rows(sql, columns)
    mine = await sql("SELECT * FROM public.mine v ORDER BY v")
    assert len(before) == 9
    assert all([*before.values(), mine])

    if by_hand:
        run_psql(
            old_url, (await stepstore_command(None, "migrate", "--sql", "--after", "0001")).out
        )
    else:
        assert await Stepstore(old_url).migrate() == "0001"

    # The changelog names two changes: a hold on a workflow id moves, and the log's digests are keyed.
    (served,) = [row for row in before["sessions"] if row["session_id"] == "served"]
    served["held"] = True
    logged = [("prune", "pruned"), ("hold", "held"), ("hold", "held-workflow"), ("erase", "erased")]
    for row, (action, name) in zip(before["retention_log"][:4], logged, strict=True):
        assert row["action"] == action
        digest = await sql.value("SELECT stepstore.log_digest('plain', $1)", name)
        if action == "hold":
            row["details"]["session"] = digest
        elif action == "erase":
            row["details"]["sessions"] = [digest]
    assert await public_rows(sql, columns) == before
    assert await sql("SELECT * FROM public.mine v ORDER BY v") == mine
    for view, names in (await public_columns(sql)).items():
        old = columns.get(view, [])
        assert names[: len(old)] == old, "A new column goes at the end."


async def test_old_calls_get_list_prices_once_the_currency_is_stated(old_url):
    sql = Sql(old_url)
    rename = """replace(usage::text, '"model": "model"', '"model": "gpt-4o"')::jsonb"""
    await sql(f"UPDATE stepstore._attempt SET usage = {rename}")
    await Stepstore(old_url).migrate()
    per_call = "SELECT DISTINCT (cost / calls)::float8 FROM stepstore.token_usage"
    assert await sql.column(per_call) == [None]

    assert (await stepstore_command(old_url, "prices", "--currency", "USD")).code == 0

    assert await sql.column(per_call) == [pytest.approx((30 * 2.5 + 7 * 10) / 1e6)]


async def test_all_that_was_stored_reads_as_before_also_after_gc(upgraded, sample):
    store, client = upgraded["encrypted"]
    for _ in range(2):
        assert not (await store.gc(client, grace="0s", apply=True)).failures
    for name, (store, client) in upgraded.items():
        expected = sample["read"][name]
        assert {key.split()[0] for key in expected} == {"claim", "checkpoint", "step"}
        assert await read_everything(store, client) == expected


async def test_holds_and_tombstones_hold(upgraded, old_url):
    store, client = upgraded["plain"]
    sql, listing = (
        Sql(old_url),
        "SELECT session_id FROM stepstore.sessions WHERE namespace = 'plain'",
    )
    assert {(hold.session_id, hold.reason) for hold in await store.holds()} == {
        ("held", "audit"),
        ("served", "by workflow id"),
    }
    with pytest.raises(RefusedError, match="is held"):
        await store.erase("held", client, delete_workflows=True, apply=True)
    await store.prune(older_than="0s", apply=True)
    # Temporal still has the histories of the erased and the pruned session.
    assert not (await store.reconcile(client, everything=True)).failures
    assert set(await sql.column(listing)) == {"held", "served", "order", "outside"}

    await sql("DELETE FROM stepstore._tombstone")
    await store.reconcile(client, everything=True)
    assert {"erased", "pruned"} <= set(await sql.column(listing))


async def test_a_run_that_was_left_waiting_finishes(upgraded):
    histories = {}
    for name, (store, client) in upgraded.items():
        handle = client.get_workflow_handle("waiting")
        async with agents.worker(client, identity="worker", build_id="upgraded"):
            await handle.signal("approve", "at last")
            assert await handle.result() == _FINISHED
        assert not (await store.reconcile(client)).failures

        state = (
            await agents.approval_graph()
            .compile(store.checkpointer())
            .aget_state(agents.thread("order"))
        )
        assert (state.values["log"], state.next) == (_FINISHED, ())
        session = await store.history.session("order")
        assert (session.status, session.forks, session.runs) == ("completed", 0, 2)
        turn = [(node, "completed") for node in ("draft", "review", "review", "stamp")]
        turn += [("ask", "interrupted"), ("ask", "completed")]
        assert [(s.node, s.status) for s in await store.history.steps("order")] == turn * 2
        histories[name] = (await handle.fetch_history()).to_json()
    if os.environ.get("RECORD_UPGRADED_RUN"):
        packed = gzip.compress(json.dumps(histories).encode())
        Path(__file__).with_name("upgraded-run.json.gz").write_bytes(packed)


async def test_a_history_that_two_releases_wrote_replays(old_url, open_store):
    """The test above wrote these histories, with RECORD_UPGRADED_RUN=1."""
    await Stepstore(old_url).migrate()
    for name, text in read_sample("upgraded-run").items():
        assert '"0.1"' in text
        assert '"upgraded"' in text
        store = await open_store(old_url, data_converter=CONVERTERS[name])
        plugins = [store.plugin(), agents.langgraph_plugin()]
        replayer = Replayer(workflows=[agents.Approval], plugins=plugins, namespace=name)
        await replayer.replay_workflow(WorkflowHistory.from_json("waiting", text))


@pytest.fixture
async def new_role(old_url):
    """Makes a role that may enter the schema, and returns its name and URL."""
    sql, names = Sql(old_url), []

    async def make():
        names.append(name := f"role_{uuid4().hex}")
        await sql(f"CREATE ROLE {name} LOGIN PASSWORD 'hunter2'")
        await sql(f"GRANT USAGE ON SCHEMA stepstore TO {name}")
        return name, f"postgresql://{name}:hunter2@{old_url.partition('@')[2]}"

    yield make
    for name in names:
        await sql(f"DROP OWNED BY {name}")
        await sql(f"DROP ROLE {name}")


async def test_a_worker_gains_the_new_tables_and_an_analyst_gains_nothing(old_url, new_role):
    sql = Sql(old_url)
    (worker, worker_url), (analyst, analyst_url) = await new_role(), await new_role()
    views = set(await public_columns(sql)) - {"model_prices"}
    await sql(f"GRANT ALL ON ALL TABLES IN SCHEMA stepstore TO {worker}")
    for view in views:
        await sql(f"GRANT SELECT ON stepstore.{view} TO {analyst}")

    await Stepstore(old_url).migrate()

    for right in ("SELECT", "INSERT", "UPDATE", "DELETE"):
        allowed = f"{_RELATIONS} AND has_table_privilege($1, oid, '{right}')"
        assert set(await sql.column(allowed, worker)) == set(await sql.column(_RELATIONS))
        assert set(await sql.column(allowed, analyst)) == (views if right == "SELECT" else set())
    await assert_round_trip(worker_url)
    for view in views:
        assert await Sql(analyst_url)(f"SELECT * FROM stepstore.{view}")
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await Sql(analyst_url)("SELECT stepstore.log_digest('plain', 'erased')")


async def test_a_killed_migration_changes_nothing_and_can_be_run_again(old_url):
    sql, before = Sql(old_url), dump(old_url)
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    blocker = await asyncpg.connect(old_url)
    # The views are replaced last, so the migration waits here with its tables already changed.
    await blocker.execute("BEGIN; CREATE TEMP TABLE t (LIKE stepstore.retention_log)")
    migration = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "stepstore", "migrate"),
        env=os.environ | {"STEPSTORE_DATABASE_URL": old_url},
        cwd=ROOT,
    )
    try:
        (pid,) = await eventually(lambda: sql.column(f"{others} AND wait_event_type = 'Lock'"))
        assert await sql(
            "SELECT FROM pg_locks WHERE pid = $1 AND granted AND mode = 'AccessExclusiveLock' "
            "AND relation = 'stepstore._attempt'::regclass",
            pid,
        )
    finally:
        migration.kill()
        await migration.wait()
        await blocker.close()

    async def has_ended():
        return not await sql(f"{others} AND pid = $1", pid)

    await eventually(has_ended)
    assert dump(old_url) == before
    assert await Stepstore(old_url).migrate() == "0001"
    assert await Stepstore(old_url).migrate() == migrations.REVISIONS[-1]
    await assert_round_trip(old_url)
