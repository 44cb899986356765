import base64

import pytest
from temporalio.client import Client

from stepstore import Stepstore
from stepstore.local import LocalStack
from tests.released.samples import CONVERTERS, read_sample, run_psql


@pytest.fixture(scope="session")
def sample():
    return read_sample("upgrade-0.1")


@pytest.fixture
async def old_url(new_database, sample):
    """The sample's database, still at revision 0001."""
    url = await new_database("template0")
    run_psql(url, sample["dump"])
    return url


@pytest.fixture
async def upgraded(old_url, sample, open_store, tmp_path):
    """A migrated store and a client for each namespace of the sample, on the sample's Temporal."""
    await Stepstore(old_url).migrate()
    (tmp_path / "temporal").mkdir()
    (tmp_path / "temporal/temporal.db").write_bytes(base64.b64decode(sample["temporal"]))
    with LocalStack(tmp_path, usual_ports=False) as private:
        private.temporal.stop_seconds = 0  # Otherwise it waits for open polls.
        private.start_temporal()
        opened = {}
        for name, converter in CONVERTERS.items():
            store = await open_store(old_url)
            options = {"data_converter": converter, "plugins": [store.plugin()]}
            address = private.temporal_address
            opened[name] = store, await Client.connect(address, namespace=name, **options)
        yield opened
        for store, _ in opened.values():
            await store.close()
