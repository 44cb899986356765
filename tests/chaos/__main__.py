"""Runs agents through faults on local servers. Prints a JSON report; exits with 1 on a problem."""

import argparse
import asyncio
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.faults import NAMES
from tests.chaos.run import ChaosRun
from tests.support.servers import isolate_environment

_FULL = {
    "hits": 200,
    "agents": 30,
    "workers": 3,
    "outage": 30,
    "pace": 4,
    "deploys": 3,
    "limit": 1200,
}
_SHORT = {"hits": 10, "agents": 8, "workers": 2, "outage": 4, "pace": 1, "deploys": 1, "limit": 400}
_HELP = {
    "hits": "go on until faults have hit this many runs",
    "agents": "agents in flight",
    "workers": "worker processes",
    "outage": "seconds for which Postgres is stopped",
    "pace": "nodes and checkpoint operations between two faults, for each agent in flight",
    "deploys": "deploys in each round of the faults",
    "limit": "seconds after which the run fails",
}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="each fault once, with few agents")
    parser.add_argument("--faults", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--without",
        nargs="+",
        choices=["reconciler", "fence", "stop", "order", "clearing"],
        default=[],
        help="turn off a safeguard, to see the check fail",
    )
    for name, text in _HELP.items():
        parser.add_argument(f"--{name}", type=int, help=f"{text} (default {_FULL[name]})")
    parser.set_defaults(**(_SHORT if parser.parse_args().short else _FULL))
    return parser.parse_args()


def main():
    options = parse_options()
    isolate_environment()
    home = Path(tempfile.mkdtemp(prefix="stepstore-chaos-"))
    home.chmod(0o755)
    logging.basicConfig(filename=home / "chaos.log", format="%(asctime)s %(name)s %(message)s")
    begun = time.monotonic()

    def say(message):
        print(f"{time.monotonic() - begun:4.0f} s  {message}", file=sys.stderr, flush=True)

    say(f"Data and logs are in {home}, which is removed if the run passes")
    # Temporal's core logs to standard output, which is kept for the report.
    with open(os.dup(1), "w") as output, open(home / "core.log", "w") as core_log:
        os.dup2(core_log.fileno(), 1)
        report = asyncio.run(ChaosRun(options, home, say)())
        print(json.dumps(report, indent=2, default=str), file=output)
    if report["problems"]:
        return 1
    shutil.rmtree(home)
    return 0


if __name__ == "__main__":
    sys.exit(main())
