import pytest
from temporalio.client import Client

from stepstore import Stepstore
from tests.released.samples import CONVERTERS, read_sample, run_psql, temporal_of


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
    with temporal_of(sample, tmp_path) as address:
        opened = {}
        for name, converter in CONVERTERS.items():
            store = await open_store(old_url)
            options = {"data_converter": converter, "plugins": [store.plugin()]}
            opened[name] = store, await Client.connect(address, namespace=name, **options)
        yield opened
        for store, _ in opened.values():
            await store.close()
