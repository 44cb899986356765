"""Opens the samples that released versions wrote."""

import base64
import gzip
import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from temporalio.converter import DataConverter

from stepstore.local import LocalStack, programs
from tests.support.codecs import ENCRYPTING

CONVERTERS = {"plain": DataConverter.default, "encrypted": ENCRYPTING}
"""Those of the namespaces in `upgrade-0.1` and `upgrade-0.2`."""


def read_sample(name):
    return json.loads(gzip.decompress(Path(__file__).with_name(f"{name}.json.gz").read_bytes()))


@contextmanager
def temporal_of(sample, home):
    """Runs a Temporal server on the sample's database, and gives its address."""
    (home / "temporal").mkdir()
    (home / "temporal/temporal.db").write_bytes(base64.b64decode(sample["temporal"]))
    with LocalStack(home, usual_ports=False) as private:
        private.temporal.stop_seconds = 0  # Otherwise it waits for open polls.
        private.start_temporal()
        yield private.temporal_address


def run_psql(url, script):
    psql = [programs.install(programs.POSTGRES) / "psql", "-q", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=script, text=True, check=True, stdout=subprocess.DEVNULL)
