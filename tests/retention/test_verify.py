from subprocess import check_output

from stepstore.local import programs
from tests.retention.support import get, put, reference, save, saved, start_holding, sweep
from tests.support.agents import prose
from tests.support.servers import delete_run

TEXT = prose("verify", 20_000)


async def test_names_the_runs_that_an_older_backup_lacks(client, store, sql):
    await start_holding(client, "before", reference(await put(store, TEXT, "before")))
    lost = await put(store, TEXT, "after")
    run = await start_holding(client, "after", reference(lost))
    assert (await store.verify()).ok

    await sql("DELETE FROM stepstore._blob WHERE id = $1", lost["blob"])
    await sql("DELETE FROM stepstore._holder")
    report = await store.verify()
    assert report.problems == {lost["blob"]: "is missing"}
    assert report.runs == [f"workflow after (run {run})"]

    await delete_run(client, "after", run)
    assert (await store.verify()).ok


async def test_a_backup_restores_with_its_claims(client, store, sql, new_database, open_store):
    claim = await put(store, TEXT, "flow")
    await start_holding(client, "flow", reference(claim))
    await save(store, "thread", TEXT)
    tools, url = programs.install(programs.POSTGRES), await new_database("template0")
    dump = check_output([tools / "pg_dump", "--format=custom", "--schema=stepstore", sql.url])
    check_output([tools / "pg_restore", f"--dbname={url}"], input=dump)

    restored = await open_store(url)
    await sweep(restored, adopt=True)
    assert (await restored.verify(deep=True)).ok
    assert await get(restored, claim) == TEXT
    assert await saved(restored, "thread") == [TEXT]


async def test_only_deep_finds_a_damaged_body_and_it_names_what_depends_on_it(client, store, sql):
    base = await put(store, TEXT, "flow")
    run = await start_holding(client, "flow", reference(await put(store, TEXT + "more", "flow")))
    await sql(
        "UPDATE stepstore._blob SET body = set_byte(body, 900, get_byte(body, 900) # 1) "
        "WHERE id = $1",
        base["blob"],
    )
    assert (await store.verify()).ok
    report = await store.verify(deep=True)
    assert list(report.problems) == [base["blob"]]
    assert report.runs == [f"workflow flow (run {run})"]


async def test_names_the_session_whose_object_is_gone(stack, open_store, bucket, in_s3, objects):
    store = await open_store(**in_s3)
    await save(store, "harmed", TEXT)
    key = max(contents := objects(), key=lambda key: len(contents[key]))
    await save(store, "whole", TEXT)
    stack.s3_client().delete_object(Bucket=bucket, Key=key)
    for deep in (False, True):
        report = await store.verify(deep=deep)
        (problem,) = report.problems.values()
        assert key in problem
        assert report.sessions == ["harmed"]
