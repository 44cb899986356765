import json

from temporalio.runtime import MetricBuffer, Runtime, TelemetryConfig

from tests.support.agents import chat, chat_graph, run_agent
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command
from tests.support.servers import CLOSED_ADDRESS


async def faults(database_url, **environment):
    finished = await stepstore_command(database_url, "doctor", "--json", **environment)
    failed = {c["name"]: c["detail"] for c in json.loads(finished.out) if c["status"] == "failed"}
    assert finished.code == bool(failed)
    return failed


async def test_each_fault_is_found_and_has_a_remedy(store, connect, database_url, bucket, sql):
    await run_agent(await connect(store, data_converter=ENCRYPTING), chat_graph(), chat(1, 10))
    assert not await faults(
        database_url,
        STEPSTORE_S3_URL=f"s3://{bucket}",
        STEPSTORE_DATA_CONVERTER="tests.support.codecs:ENCRYPTING",
    )
    await sql("UPDATE stepstore._run SET due_at = now() - interval '1 hour'")

    found = await faults(database_url, STEPSTORE_S3_URL="s3://UP", TEMPORAL_ADDRESS=CLOSED_ADDRESS)

    remedies = {
        "s3": "S3",
        "temporal": "TEMPORAL_ADDRESS",
        "codec": "STEPSTORE_DATA_CONVERTER",
        "reconcile lag": "stepstore reconcile",
    }
    assert found.keys() == remedies.keys()
    assert all(remedy in found[name] for name, remedy in remedies.items())


async def test_commits_that_a_crash_could_lose_are_a_fault(database_url, namespace, sql):
    await sql(f"ALTER DATABASE {database_url.rpartition('/')[2]} SET synchronous_commit = off")
    assert "synchronous_commit off" in (await faults(database_url))["postgres"]


async def test_a_full_disk_is_a_fault(database_url, namespace, sql):
    """As on a real one, only a row that needs a new page fails."""
    await sql(
        "CREATE FUNCTION fill_up() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$"
    )
    await sql(
        "CREATE TRIGGER fill_up AFTER INSERT ON stepstore._blob FOR EACH ROW "
        "WHEN (pg_column_size(NEW.body) > 8192) EXECUTE FUNCTION fill_up()"
    )
    found = await faults(database_url)
    assert list(found) == ["write"]
    assert "No space left on device" in found["write"]
    assert await sql("SELECT FROM stepstore._scope") == []


async def test_the_write_leaves_no_row_and_is_not_tried_on_a_replica(database_url, namespace, sql):
    assert not await faults(database_url)
    assert await sql("SELECT FROM stepstore._scope UNION ALL SELECT FROM stepstore._blob") == []

    name = database_url.rpartition("/")[2]
    await sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    found = await faults(database_url)
    assert list(found) == ["postgres"]
    assert "is read-only" in found["postgres"]


async def test_migrate_is_the_remedy_for_a_missing_schema(new_database, namespace):
    url = await new_database("template0")
    assert "stepstore migrate" in (await faults(url))["schema"]
    assert "is now at" in (await stepstore_command(url, "migrate")).out
    assert not await faults(url)


async def test_migrate_prints_its_sql_without_connecting():
    finished = await stepstore_command(
        f"postgresql://{CLOSED_ADDRESS}/x", "migrate", "--sql", STEPSTORE_SCHEMA="mine"
    )
    assert 'CREATE VIEW "mine".steps' in finished.out
    assert finished.out.startswith("BEGIN;")


async def test_metrics_reach_the_runtimes_meter(store, connect, sql):
    buffer = MetricBuffer(100_000)
    runtime = Runtime(telemetry=TelemetryConfig(metrics=buffer))
    await run_agent(await connect(store, runtime=runtime), chat_graph(), chat(3, 5000))

    updates = [
        each for each in buffer.retrieve_updates() if each.metric.name.startswith("stepstore")
    ]

    def total(name):
        return sum(each.value for each in updates if each.metric.name == f"stepstore_{name}")

    (usage,) = await sql("SELECT * FROM stepstore.storage_usage")
    assert total("bytes_in") >= usage["payload_bytes"]
    assert total("bytes_stored") == usage["stored_bytes"]
    assert total("cache_hits") > 0
    operations = {each.attributes.get("operation") for each in updates}
    assert operations >= {"store", "retrieve", "record"}
