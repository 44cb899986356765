"""The local stack and the demo, as a new user meets them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, STDOUT

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from stepstore.cli import app, context
from stepstore.errors import ConfigurationError, UnavailableError
from stepstore.local import LocalStack
from stepstore.local.process import ServerProcess
from tests.support.commands import ROOT, stepstore_command
from tests.support.servers import Sql


@pytest.fixture
def home(monkeypatch):
    folder = Path(tempfile.mkdtemp(prefix="stepstore-home-"))
    folder.chmod(0o755)
    monkeypatch.setenv("STEPSTORE_HOME", str(folder))
    with LocalStack(folder, usual_ports=False):
        pass  # Leaves the usual ports to the developer's own stack.
    yield folder
    with LocalStack(folder):
        pass  # Stops whatever a failed test left running.
    shutil.rmtree(folder)


def servers_of(home):
    stack = LocalStack(home)
    return [found for s in (stack.postgres, stack.temporal, stack.seaweedfs) if (found := s.find())]


@contextmanager
def running(line, until, **options):
    """Runs a shell command for the length of the block. Yields its output up to `until`."""
    with subprocess.Popen(
        f"exec {line}", shell=True, stdout=PIPE, stderr=STDOUT, text=True, **options
    ) as process:
        try:
            output = ""
            while until not in output:
                output += (more := process.stdout.readline())
                assert more, output
            yield output
        finally:
            process.send_signal(signal.SIGTERM)


def exports_in(output):
    lines = [line for line in output.splitlines() if line.startswith("export ")]
    return dict(shlex.split(line)[1].split("=", 1) for line in lines)


async def test_the_demo_outgrows_the_limit_and_what_it_suggests_works_as_printed(home, tmp_path):
    # As under `make demo`: started by its path, and not on the PATH.
    (tmp_path / ".venv").symlink_to(sys.prefix)
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": os.defpath, "PYTHONPATH": str(ROOT)}}
    demo = subprocess.run([".venv/bin/stepstore", "demo"], capture_output=True, text=True, **place)

    assert demo.returncode == 0, demo.stderr
    assert "uses the local stack" in demo.stderr
    assert "Confirmed notes" in (tmp_path / "stepstore-report.md").read_text()
    assert servers_of(home) == []

    suggested = demo.stdout.partition("See one step:")[2]
    show, serve, local, *query = re.findall(r"(?m)^  (.*)", suggested)
    with running(local, "Ready.", **place) as output:
        rows = await Sql(exports_in(output)["STEPSTORE_DATABASE_URL"])(" ".join(query))
        assert ("analyse", 2) in [(row["node"], row["attempt"]) for row in rows]
        assert "Delta" in subprocess.check_output(show, shell=True, text=True, **place)

        (session,) = json.loads((await stepstore_command(None, "sessions", "--json")).out)
        shown = await stepstore_command(None, "show", session["session_id"], "--step", 10, "--json")
        step = json.loads(shown.out)
        assert (step["node"], step["attempt"], step["status"]) == ("analyse", 2, "completed")
        assert len(json.dumps(step["input"])) > 5_000_000

        with running(serve, "Codec server", **place) as output:
            url = re.search(r"Viewer: +(\S+)", output)[1]
            assert session["session_id"] in httpx.get(url, trust_env=False, timeout=60).text


async def test_the_readmes_example_runs(database_url, sql, stack, tmp_path):
    blocks = re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "README.md").read_text())
    first = dict(reversed(blocks))
    (tmp_path / "example.py").write_text(first["python"])
    settings = {"STEPSTORE_DATABASE_URL": database_url, "TEMPORAL_ADDRESS": stack.temporal_address}
    environment = os.environ | settings | {"PYTHONPATH": str(ROOT)}

    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, check=True)

    assert {row["status"] for row in await sql(first["sql"])} == {"completed"}


async def test_local_serves_on_loopback_until_it_is_stopped(home):
    command = shlex.join([sys.executable, "-m", "stepstore", "local", "--s3"])
    with running(command, "Ready. Press Ctrl-C to stop.") as output:
        sql = Sql(exports_in(output)["STEPSTORE_DATABASE_URL"])
        assert await sql("SELECT * FROM stepstore.steps") == []
        doctor = await stepstore_command(None, "doctor", "--local")
        assert (doctor.code, "can write, read and delete" in doctor.out) == (0, True), doctor.out

        servers = servers_of(home)
        assert len(servers) == 3, "A command must not stop servers that another is using."
        sockets = [each for server in servers for each in server.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert servers_of(home) == []


def test_dev_gives_an_app_a_namespace_of_its_own(home):
    words = [sys.executable, "-m", "stepstore", "dev", "examples/echo", "--port", "0", "-n", "shop"]
    with running(shlex.join(words), "Viewer:", cwd=ROOT) as output:
        body = {"assistant_id": "agent", "input": {"messages": "Hello"}}
        answer = httpx.post(
            re.search(r"API: +(\S+)", output)[1] + "/runs/wait", json=body, timeout=30
        )
        assert [each["type"] for each in answer.json()["messages"]] == ["human", "ai"]
        assert "no namespace" not in output


@pytest.mark.parametrize(
    "command",
    [
        *("gc", "prune --older-than 1d", "erase one", "verify", "doctor", "hold one", "rekey"),
        *("import-checkpoints postgresql:///source", "reconcile", "schedule", "worker", "migrate"),
    ],
)
def test_a_command_for_scripts_never_guesses_which_store_is_meant(command, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(context, "local_stack", lambda **_: pytest.fail("It used the local stack."))
    with pytest.raises(ConfigurationError, match=r"is not set.*--local"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    monkeypatch.setenv("STEPSTORE_DATABASE_URL", "not a URL")
    with pytest.raises(ConfigurationError, match="Drop one of them"):
        CliRunner().invoke(app, f"{command} --local", catch_exceptions=False)


def test_a_scripts_background_command_stops_on_sigterm(database_url, namespace):
    with subprocess.Popen(
        ["sh", "-c", 'trap "" INT; exec "$0" -m stepstore worker', sys.executable],
        env=os.environ | {"STEPSTORE_DATABASE_URL": database_url},
        stderr=subprocess.PIPE,
        text=True,
    ) as worker:
        try:
            assert any(line.startswith("Serving") for line in worker.stderr)
            worker.terminate()
            assert worker.wait(30) == 0
        finally:
            worker.kill()


async def test_the_demo_says_why_it_cannot_use_a_folder(database_url, namespace, tmp_path):
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\0")
    for folder, cause in [(tmp_path / "none", "is not a folder"), (tmp_path, "no UTF-8 text file")]:
        finished = await stepstore_command(
            database_url, "demo", folder, "--report", tmp_path / "r.md"
        )
        assert finished.code == 1
        assert cause in finished.err.splitlines()[-1]
        assert "Traceback" not in finished.err


async def test_the_wheel_runs_the_demo_outside_the_checkout(home, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_bytes("\ufeffTODO: caf\xe9\r\n".encode())
    program = "import stepstore.cli as c; assert 'site/stepstore' in c.__file__; c.main()"

    subprocess.run(
        [sys.executable, "-c", program, "demo", "notes"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )

    assert "    a.txt:1  TODO: café\n" in (tmp_path / "stepstore-report.md").read_text()


def test_the_compose_file_is_valid():
    from stepstore.local import programs

    binaries = programs.install("docker-compose")
    compose = next(binaries.parent.rglob("docker-compose"))
    done = subprocess.run(
        [compose, "config", "--services"], cwd=ROOT, capture_output=True, text=True
    )
    assert set(done.stdout.split()) >= {
        "postgres",
        "temporal",
        "s3",
        "migrate",
        "api",
        "demo-worker",
        "maintenance",
    }, done.stderr


@pytest.mark.parametrize(("cause", "starts"), [("bind: address already in use", 3), ("Broken", 1)])
def test_a_server_is_started_again_only_if_it_lost_a_port(tmp_path, cause, starts):
    command = ["sh", "-c", f"echo >> starts; echo {cause}"]
    with pytest.raises(UnavailableError, match="did not start"):
        ServerProcess(tmp_path, "server").start(command, lambda: False)
    assert len((tmp_path / "starts").read_text()) == starts
