import csv
import io
import json
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import pytest

from stepstore._util.times import parse_duration, parse_time
from stepstore.errors import ConfigurationError
from tests.support.agents import Job, chain, chat, chat_graph, run_agent
from tests.support.commands import stepstore_command
from tests.support.servers import CLOSED_ADDRESS

NASTY = "\x1b[2J\x9b[bold]<b>" + "y" * 20_000


async def nasty(state):
    return {"messages": [NASTY, float("nan")]}


@pytest.fixture
async def command(client, database_url):
    await run_agent(client, chain(nasty), Job({"messages": ["hi"]}, "=1+1", "workflow"))
    return lambda *arguments, **environment: stepstore_command(
        database_url, *arguments, **environment
    )


async def test_show_prints_exact_values_as_harmless_text(command):
    shown = await command("show", "=1+1", "--step", 1)
    assert "\x1b" not in shown.out
    assert "\x9b" not in shown.out
    assert shown.out.count("[bold]<b>" + "y" * 20_000) == 2  # The delta, and the state after it.

    step = json.loads((await command("show", "=1+1", "--step", 1, "--json")).out)
    assert step["input"] == {"messages": ["hi"]}
    assert step["delta"] == {"messages": [NASTY, "NaN"]}
    assert step["state"]["messages"][:2] == ["hi", NASTY]


async def test_show_prints_a_state_whose_keys_json_lacks(store, database_url):
    async def keyed(state):
        return {"messages": [{b"raw": 1, date(2026, 3, 1): float("inf"), 7: 3}]}

    app = chain(keyed).compile(checkpointer=store.checkpointer())
    await app.ainvoke({"messages": []}, {"configurable": {"thread_id": "keys"}})
    arguments = database_url, "show", "keys", "--step", 1
    step = json.loads((await stepstore_command(*arguments, "--json")).out)
    assert step["delta"] == {"messages": [{"cmF3": 1, "2026-03-01": "Infinity", "7": 3}]}
    assert '"cmF3": 1' in (await stepstore_command(*arguments)).out


async def test_export_gives_the_exact_delta_and_no_formula(command):
    (line,) = (await command("export")).out.splitlines()
    (row,) = csv.DictReader(io.StringIO((await command("export", "=1+1", "--format", "CSV")).out))

    assert json.loads(line)["delta"] == json.loads(row["delta"]) == {"messages": [NASTY, "NaN"]}
    assert (json.loads(line)["session_id"], row["session_id"]) == ("=1+1", "'=1+1")


async def test_export_filters(command):
    matching = ["--since", "1h", "--until", "2999/1/1", "--graph", "agent", "--status", "Completed"]
    assert len((await command("export", *matching)).out.splitlines()) == 1
    for other in (
        ["--since", "2999-01-01"],
        ["--until", "yesterday"],
        ["--graph", "'; --"],
        ["--status", "timed out"],
    ):
        finished = await command("export", *other)
        assert (finished.code, finished.out) == (0, "")


async def test_stats_and_sessions_give_json(command):
    stats = json.loads((await command("stats", "--json")).out)
    assert [(node["node"], node["runs"]) for node in stats["nodes"]] == [("nasty", 1)]
    assert "handed over" in (await command("stats")).out
    (session,) = json.loads((await command("sessions", "1+", "--json")).out)
    assert (session["session_id"], session["steps"]) == ("=1+1", 1)


async def test_bad_input_gets_one_line(command):
    for arguments, environment, message in [
        (["show", "nobody"], {}, "no session nobody"),
        (["show", "=1+1", "--step", 9], {}, "has no step 9"),
        (["export", "--since", "01/02/2026"], {}, "Put the year first"),
        (["export", "--status", "fine"], {}, "Use one of"),
        (["stats"], {"STEPSTORE_DATA_CONVERTER": "no.such:thing"}, "module:object"),
        (["reconcile"], {"TEMPORAL_ADDRESS": CLOSED_ADDRESS}, "TEMPORAL_ADDRESS"),
        (["reconcile", "-n", "nowhere"], {}, "no namespace 'nowhere'"),
    ]:
        finished = await command(*arguments, **environment)
        assert (finished.code, finished.out) == (1, "")
        (line,) = finished.err.splitlines()
        assert message in line


async def test_export_into_head_ends_quietly(client, database_url, monkeypatch):
    await run_agent(client, chat_graph(), chat(12, 30_000))
    monkeypatch.setenv("STEPSTORE_DATABASE_URL", database_url)
    pipeline = f"set -o pipefail; '{sys.executable}' -m stepstore export | head -n 1"

    done = subprocess.run(["bash", "-c", pipeline], capture_output=True, text=True)

    assert (done.returncode, done.stderr, json.loads(done.stdout)["number"]) == (0, "", 1)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "stepstore", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"temporalio", "langgraph", "botocore", "boto3", "aioboto3", "sqlalchemy"}


@pytest.mark.parametrize(
    ("typed", "hours"),
    [
        ("0s", 0),
        ("36h", 36),
        (" 90D ", 2160),
        ("P90D", 2160),
        ("PT30M", 0.5),
        ("1d 12h", 36),
        ("1.5 days", 36),
    ],
)
def test_durations_read_as_people_type_them(typed, hours):
    assert parse_duration(typed) == timedelta(hours=hours)


@pytest.mark.parametrize(
    "typed", ["90", "", "-1d", "3M", "P3M", "1y", "1,5d", "d", "P", "9" * 30 + "d"]
)
def test_unclear_durations_are_refused(typed):
    with pytest.raises(ConfigurationError):
        parse_duration(typed)


@pytest.mark.parametrize(
    "typed",
    ["2026-03-01", "2026/3/1", "2026-03-01 00:00 UTC", "2026-03-01t01:00+01:00", "20260301"],
)
def test_dates_read_as_people_type_them(typed):
    assert parse_time(typed) == datetime(2026, 3, 1, tzinfo=UTC)
