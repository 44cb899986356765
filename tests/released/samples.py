"""Opens the samples that released versions wrote."""

import gzip
import json
import subprocess
from pathlib import Path

from temporalio.converter import DataConverter

from stepstore.local import programs
from tests.support.codecs import ENCRYPTING

CONVERTERS = {"plain": DataConverter.default, "encrypted": ENCRYPTING}
"""Those of the namespaces in `upgrade-0.1`."""


def read_sample(name):
    return json.loads(gzip.decompress(Path(__file__).with_name(f"{name}.json.gz").read_bytes()))


def run_psql(url, script):
    psql = [programs.install(programs.POSTGRES) / "psql", "-q", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=script, text=True, check=True, stdout=subprocess.DEVNULL)
