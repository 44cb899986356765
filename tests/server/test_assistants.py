"""Assistants, crons and the Store, through the real SDK."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

from tests.server.support import new_thread, only_ours, status_of, until


async def test_each_graph_has_a_default_assistant(api):
    (default,) = await api.assistants.search(graph_id="chat", metadata={"created_by": "system"})
    # As on every Agent Server, so that a front end's settings keep working.
    assert default["assistant_id"] == "eb6db400-e3c8-5d06-a834-015cb89efe69"
    assert (default["name"], default["description"]) == ("chat", "Repeats what it is told.")
    assert await api.assistants.get(default["assistant_id"]) == default
    ids = {
        each["graph_id"]: each["assistant_id"]
        for each in await api.assistants.search(metadata={"created_by": "system"})
    }
    schemas = await api.assistants.get_schemas(ids["mirror"])
    assert set(schemas["context_schema"]["properties"]) == {"tone", "size"}
    assert set(schemas["state_schema"]["properties"]) == {"given", "seen"}
    assert (
        "messages" in (await api.assistants.get_schemas(ids["chat"]))["input_schema"]["properties"]
    )
    assert list(await api.assistants.get_subgraphs(ids["nested"])) == ["inner"]
    for name, xray, node in [
        ("nested", False, "inner"),
        ("nested", True, "inner:ask"),
        ("made", False, "tell"),
    ]:
        drawing = await api.assistants.get_graph(name, xray=xray)
        assert node in [each["id"] for each in drawing["nodes"]]


async def test_an_assistant_has_versions_and_configures_its_runs(api):
    own = {"group": str(uuid4())}
    made = await api.assistants.create(
        "mirror", context={"tone": "a", "size": 2}, metadata=own, name="Ann"
    )
    id = made["assistant_id"]

    async def context(**options):
        return (await api.runs.wait(None, id, input={}, **options))["seen"]["context"]

    assert await context(context={"size": 3}) == {"tone": "a", "size": 3}
    changed = await api.assistants.update(
        id, config={"configurable": {"tone": "b"}}, metadata={"v": 2}
    )
    assert (changed["version"], changed["metadata"], changed["name"]) == (2, own | {"v": 2}, "Ann")
    assert await context() == {"tone": "b", "size": 1}
    assert [each["version"] for each in await api.assistants.get_versions(id)] == [2, 1]
    assert (await api.assistants.set_latest(id, 1))["version"] == 1
    assert (await api.assistants.update(id, description="Third"))["version"] == 3
    assert await status_of(api.assistants.set_latest(id, 9)) == 404
    assert await status_of(api.assistants.create("mirror", assistant_id=id)) == 409
    assert (await api.assistants.create("steps", assistant_id=id, if_exists="do_nothing"))[
        "name"
    ] == "Ann"
    assert await status_of(api.assistants.create("nothing")) == 404

    await api.assistants.create("steps", metadata=own, name="Bob")
    options = {
        "sort_by": "name",
        "sort_order": "asc",
        "select": ["name"],
        "response_format": "object",
    }
    page = await api.assistants.search(metadata=own, limit=1, **options)
    assert page == {"assistants": [{"name": "Ann"}], "next": "1"}
    assert await api.assistants.count(metadata=own, name="bo") == 1
    thread = await new_thread(api)
    await api.runs.wait(thread, id, input={})
    await api.assistants.delete(id, delete_threads=True)
    assert (
        await status_of(api.assistants.get(id)) == await status_of(api.threads.get(thread)) == 404
    )


@only_ours
async def test_going_back_a_version_restores_its_context_and_defaults_are_read_only(api):
    id = (await api.assistants.create("mirror", context={"tone": "a"}))["assistant_id"]
    await api.assistants.update(id, context={"tone": "b"})
    assert (await api.assistants.set_latest(id, 1))["context"] == {"tone": "a"}
    assert await status_of(api.assistants.delete("mirror")) == 403
    assert await status_of(api.assistants.update("mirror", name="x")) == 403


async def test_a_cron_is_made_found_changed_and_deleted(api, http):
    own, end = {"group": str(uuid4())}, datetime.now(UTC) + timedelta(days=800)
    options = {"schedule": "30 9 1 1 *", "timezone": "Asia/Tokyo", "end_time": end, "metadata": own}
    cron = await api.crons.create("steps", input={"log": [1]}, **options)
    id = cron["cron_id"]
    assert cron["next_run_date"].endswith("-01-01T00:30:00+00:00")
    assert (cron["payload"]["input"], cron["thread_id"], cron["enabled"]) == (
        {"log": [1]},
        None,
        True,
    )
    changed = await api.crons.update(id, schedule="0 9 2 1 *", enabled=False, input={"log": [2]})
    assert (changed["payload"]["input"], changed["enabled"]) == ({"log": [2]}, False)
    assert await api.crons.search(metadata=own, select=["schedule"]) == [{"schedule": "0 9 2 1 *"}]
    assert await api.crons.search(metadata=own, enabled=True) == []
    assert await api.crons.count(metadata=own, assistant_id=cron["assistant_id"]) == 1
    assert await status_of(api.crons.create("steps", schedule="often")) == 422
    assert (
        await status_of(api.crons.create_for_thread(str(uuid4()), "steps", schedule="0 0 * * *"))
        == 404
    )
    assert (await api.crons.update(id, end_time=None))["end_time"] is None
    await api.crons.delete(id)
    assert (await http.get(f"/runs/crons/{id}")).status_code == 404


async def test_crons_make_runs(api):
    thread, mark = await new_thread(api), str(uuid4())
    options = {"schedule": "* * * * * *", "input": {"log": ["tick"]}}
    crons = [
        await api.crons.create_for_thread(thread, "steps", **options),
        await api.crons.create(
            "steps", on_run_completed="keep", **options | {"input": {"log": [mark]}}
        ),
    ]

    async def have_run():
        threads = await api.threads.search(metadata={"graph_id": "steps"}, status="idle")
        logs = [each["values"].get("log") for each in threads if each["values"]]
        return [mark, "first", "second"] in logs and await api.runs.list(thread, status="success")

    try:
        await until(have_run)
    finally:
        for cron in crons:
            await api.crons.delete(cron["cron_id"])
    assert (await api.threads.get_state(thread))["values"]["log"][:3] == ["tick", "first", "second"]


async def test_the_store(api):
    top = uuid4().hex
    for n, path in enumerate([["a"], ["a", "b"], ["c", "b"]]):
        await api.store.put_item([top, *path], f"k{n}", {"n": n})
    item = await api.store.get_item([top, "a", "b"], "k1")
    assert (item["namespace"], item["key"], item["value"]) == ([top, "a", "b"], "k1", {"n": 1})
    found = await api.store.search_items([top], filter={"n": {"$gt": 0}})
    assert sorted(each["key"] for each in found["items"]) == ["k1", "k2"]
    listed = await api.store.list_namespaces(prefix=[top], max_depth=2)
    assert listed == {"namespaces": [[top, "a"], [top, "c"]]}
    assert len((await api.store.list_namespaces(prefix=[top], suffix=["b"]))["namespaces"]) == 2
    await api.store.delete_item([top, "a", "b"], "k1")
    assert await api.store.get_item([top, "a", "b"], "k1") is None
    assert await status_of(api.store.put_item([top, ""], "k", {})) == 422


async def test_a_schedule_may_be_a_nickname_or_have_a_question_mark(api):
    async def next_time(schedule):
        cron = await api.crons.create("steps", schedule=schedule, input={})
        await api.crons.delete(cron["cron_id"])
        return cron["next_run_date"]

    same = {"@daily": "0 0 * * *", "@weekly": "0 0 * * SUN", "0 0 ? * MON": "0 0 * * MON"}
    for schedule, usual in same.items():
        assert await next_time(schedule) == await next_time(usual)
