"""Release 0.1 took a connection for a write. What it noted then no longer binds a store."""

from stepstore import Stepstore
from tests.released.samples import read_sample, run_psql
from tests.retention.support import save, saved
from tests.support.servers import Sql


async def test_a_namespace_that_was_only_connected_to_is_freed(new_database, open_store):
    released = read_sample("store-0.1")
    url = await new_database("template0")
    run_psql(url, released["dump"])
    await Sql(url)(
        "INSERT INTO stepstore._namespace VALUES ('visited', true, true, false, '{a/b}')"
    )
    await Stepstore(url).migrate()
    store = await open_store(url)

    assert {each.name: each.in_temporal for each in await store.namespaces()} == {
        "visited": False,
        **{each["name"]: True for each in released["namespaces"]},
    }
    await store.update_namespace("visited", codec=False)
    await save(store, "thread", "text", namespace="visited")
    assert await saved(store, "thread", namespace="visited") == ["text"]
