"""A released store lists the same messages once it is migrated, and `backfill` adds the rest."""

from stepstore import Stepstore
from tests.released.samples import read_sample, run_psql
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command
from tests.support.servers import Sql

NEW = {"state_key", "agent", "parent_tool_call_id"}


async def listed(sql):
    """Both views, without their new columns."""
    return [
        [
            {name: value for name, value in row.items() if name not in NEW}
            for row in await sql(f"SELECT * FROM stepstore.{view} ORDER BY {order}")
        ]
        for view, order in (("messages", "1, 2, 3"), ("tool_calls", "1, 2, 3, 4, status"))
    ]


async def assert_reads_the_same(store, sample, namespace):
    assert sample["read"][namespace]
    for name, values in sample["read"][namespace].items():
        messages = await store.history.messages(name, namespace=namespace)
        assert [[m.role, m.text, m.edited, m.step_number] for m in messages] == values, name


async def test_the_messages_and_search_index_of_0_3_open(new_database, open_store):
    sample, url = read_sample("conversations-0.3"), await new_database("template0")
    run_psql(url, sample["dump"])
    await Stepstore(url).migrate()
    store = await open_store(url)
    await assert_reads_the_same(store, sample, "default")
    await assert_reads_the_same(await open_store(url, data_converter=ENCRYPTING), sample, "hidden")
    found = await store.history.sessions(search="Lindqvist okapi", namespace="default")
    assert [each.session_id for each in found] == ["long"]


async def test_migrating_keeps_every_row_and_value(new_database, open_store):
    sample, sql = read_sample("conversations-0.2"), Sql(await new_database("template0"))
    run_psql(sql.url, sample["dump"])
    before = await listed(sql)
    assert all(before)
    await Stepstore(sql.url).migrate()
    assert await listed(sql) == before
    assert "stepstore backfill" in (await stepstore_command(sql.url, "sessions", "Lindqvist")).err

    for namespace, options in (("default", {}), ("hidden", {"data_converter": ENCRYPTING})):
        store, where = await open_store(sql.url, **options), {"namespace": namespace}
        await assert_reads_the_same(store, sample, namespace)
        assert (await store.backfill(**where)).failures == {}
        assert not await store.history.awaits_backfill(**where)
        inner = [m for m in await store.history.messages("subagent", **where) if m.agent]
        assert [(m.agent, m.parent_tool_call_id) for m in inner] == [
            ("finder", "call-research")
        ] * 2
        swarm = await store.history.conversation("swarm", **where)
        assert [m.role for m in swarm] == ["user", "assistant", "tool", "assistant"]
        found = await store.history.sessions(search="Lindqvist okapi", **where)
        assert [each.session_id for each in found] == ["long"] * (namespace == "default")

    messages, calls = await listed(sql)
    assert messages == before[0]
    added = [(call["name"], call["status"]) for call in calls if call not in before[1]]
    assert (added, len(calls)) == (
        [("web_search", "success"), (None, "success")],
        len(before[1]) + 2,
    )
    assert await sql.column("SELECT DISTINCT state_key FROM stepstore.messages ORDER BY 1") == [
        *("history", "messages", None)
    ]
