import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.chaos.faults import NAMES
from tests.support.commands import ROOT

pytestmark = pytest.mark.timeout(480)


def chaos(arguments=""):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        done = subprocess.run(
            [sys.executable, "-m", "tests.chaos", "--short", *arguments.split()],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": folder},
            stdout=subprocess.PIPE,
        )
    return done.returncode, json.loads(done.stdout)


def test_nothing_is_lost_under_any_fault():
    code, report = chaos()
    assert report["problems"] == {}
    assert code == 0
    assert {name for name, fault in report["faults"].items() if fault["runs hit"]} == set(NAMES)
    assert report["checked"]["replays"] == report["runs"]
    assert all(
        report["checked"][name] for name in ("claims", "retried rows", "checkpoints", "streams")
    )
    assert report["retention"]["sessions pruned"]
    for name in ("turns by node, completed", "turns by run, completed", "turns sent again"):
        assert report["checked"][name]
    assert report["checked"]["runs that waited"] and report["checked"]["runs stopped midway"]


def test_the_check_fails_without_the_reconciler_and_the_fence():
    code, report = chaos("--without reconciler fence --faults kill_after_checkpoint --hits 4")
    assert code == 1
    assert {"wrong row", "wrong checkpoint"} <= report["problems"].keys()
