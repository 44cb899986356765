"""Release 0.1 took a connection for a write. What it noted then no longer binds a store."""

import gzip
import json
import subprocess
from pathlib import Path

from stepstore import Stepstore
from stepstore.local import programs
from tests.retention.support import save, saved
from tests.support.servers import Sql


async def test_a_namespace_that_was_only_connected_to_is_freed(new_database, open_store):
    released = json.loads(
        gzip.decompress(Path(__file__).with_name("store-0.1.json.gz").read_bytes())
    )
    url = await new_database("template0")
    psql = [programs.install(programs.POSTGRES) / "psql", "-q", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=released["dump"], text=True, check=True)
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
