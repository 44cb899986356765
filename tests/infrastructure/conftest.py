import shutil
import tempfile
from pathlib import Path

import pytest

from tests.infrastructure.servers import PgBouncer, TlsPostgres
from tests.support.minio import Minio


@pytest.fixture(scope="session")
def home():
    folder = Path(tempfile.mkdtemp(prefix="stepstore-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tls_postgres(home):
    server = TlsPostgres(home)
    server.launch()
    yield server
    server.stop()


@pytest.fixture
def pooled_url(home, database_url):
    """The URL of the test's database by way of PgBouncer."""
    server = PgBouncer(home)
    yield server.launch(database_url)
    server.stop()


@pytest.fixture(scope="session")
def minio_server(home):
    server = Minio(home)
    server.launch()
    yield server
    server.stop()
