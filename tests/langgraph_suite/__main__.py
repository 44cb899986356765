"""Runs LangGraph's own async tests with each call of a graph routed through `store.remote`.

They need pytest-mock and syrupy. Arguments that are not listed here go to pytest.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from stepstore import Stepstore
from stepstore.local import LocalStack
from tests.support.commands import ROOT
from tests.support.servers import Sql, isolate_environment, with_database

_PYTEST = (
    # Loaded after anyio's plugin, ours replaces its fixture `anyio_backend`.
    *("-p", "no:anyio", "-p", "anyio.pytest_plugin", "-p", "through_remote"),
    *("-p", "no:asyncio", "-p", "no:cacheprovider"),
    # LangGraph's conftest would connect to servers of its own, so the plugin has the fixtures.
    *("--noconftest", "--timeout=600", "--snapshot-warn-unused", "--tb=short", "-q"),
)


async def _prepare(url):
    """Each test copies the database `migrated`."""
    await Sql(url)("ALTER SYSTEM SET fsync = off")
    await Sql(url)("SELECT pg_reload_conf()")
    await Sql(url)("CREATE DATABASE migrated")
    await Stepstore(with_database(url, "migrated")).migrate()


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.langgraph_suite", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("checkout", type=Path, help="LangGraph's repository, or its unpacked sdist")
    parser.add_argument(
        "--activity-per",
        choices=["node", "run", "plain"],
        default="node",
        help="`plain` routes nothing, and so shows which tests fail without stepstore",
    )
    options, for_pytest = parser.parse_known_args()
    places = options.checkout / "libs" / "langgraph", options.checkout
    source = next((each for each in places if (each / "tests/test_pregel_async.py").exists()), None)
    if source is None:
        parser.error(f"{options.checkout} does not have LangGraph's tests.")
    version = tomllib.loads((source / "pyproject.toml").read_text())["project"]["version"]
    if version != (installed := metadata.version("langgraph")):
        parser.error(f"These tests are of LangGraph {version}, but {installed} is installed.")

    isolate_environment()
    with tempfile.TemporaryDirectory(prefix="stepstore-langgraph-") as folder:
        home = Path(folder)
        home.chmod(0o755)
        # Away from their checkout, they import the installed LangGraph.
        tests = shutil.copytree(source / "tests", home / "suite" / "tests")
        files = [*sorted(tests.glob("*_async.py")), tests / "test_interruption.py"]
        # Both projects have a package `tests`, so the plugin is imported as a top-level module.
        path = [Path(__file__).parent, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        arguments = [*_PYTEST, f"--activity-per={options.activity_per}", *for_pytest, *files]
        with LocalStack(home, usual_ports=False) as stack:
            stack.start_postgres()
            stack.start_temporal()
            stack.temporal.stop_seconds = 0
            asyncio.run(_prepare(stack.database_url))
            environment = {
                "PYTHONPATH": os.pathsep.join(map(str, path)),
                "STEPSTORE_DATABASE_URL": stack.database_url,
                "TEMPORAL_ADDRESS": stack.temporal_address,
            }
            return subprocess.call(
                [sys.executable, "-m", "pytest", *arguments],
                cwd=tests.parent,
                env=os.environ | environment,
            )


if __name__ == "__main__":
    sys.exit(main())
