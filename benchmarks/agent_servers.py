"""Servers that speak the Agent Server's API: ours, and Aegra and `langgraph dev` as peers."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.lab import ROOT, Arena
from stepstore.local import programs
from stepstore.local.process import HOST, ServerProcess, free_ports, listening

_PEERS = {"aegra": "aegra-api==0.11.0", "langgraph-dev": "langgraph-cli[inmem]"}


def _programs_of(peer: str) -> Path:
    """Each peer has an environment of its own. Aegra needs Python 3.12."""
    home = ROOT / f".venv-{peer}"
    if not (home / "bin" / "uvicorn").exists():
        print(f"Installing {_PEERS[peer]} in {home.name}", file=sys.stderr)
        base = programs.install("python 3.12.*") / "python"
        subprocess.run([base, "-m", "venv", home], check=True)
        packages = _PEERS[peer], "langchain", "deepagents"
        subprocess.run([home / "bin" / "pip", "install", "--quiet", *packages], check=True)
    return home / "bin"


@contextmanager
def serving(arena: Arena, agent: str, *, redis: bool = True, per: str = "run") -> Iterator[str]:
    """Serve the module `agent` from the arena's contender and database. Gives the API's address."""
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepstore-bench-")))
        port, redis_port = free_ports([0, 0])
        graph = f"{ROOT / agent.replace('.', '/')}.py:agent"
        config = home / "langgraph.json"
        config.write_text(json.dumps({"dependencies": [str(ROOT)], "graphs": {"agent": graph}}))
        environment = arena.lab.servers.environment | {"PYTHONPATH": str(ROOT)}

        def start(name: str, on: int, *command: object) -> None:
            cleanup.callback((process := ServerProcess(home, name)).stop)
            process.start([*command, "--port", on], lambda: listening(on), env=environment)

        if arena.contender == "aegra":
            environment |= {"AEGRA_CONFIG": str(config), "DATABASE_URL": arena.url}
            environment |= {"AUTH_TYPE": "noop", "OTEL_TARGETS": "", "LOG_LEVEL": "WARNING"}
            environment |= {"REDIS_BROKER_ENABLED": str(redis).lower()}
            environment |= {"REDIS_URL": f"redis://{HOST}:{redis_port}/0"}
            if redis:
                program = programs.install("redis-server") / "redis-server"
                start("redis", redis_port, program, "--bind", HOST)
            start("aegra", port, _programs_of("aegra") / "uvicorn", "aegra_api.main:app")
        elif arena.contender == "langgraph-dev":
            environment |= {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true"}
            dev = _programs_of("langgraph-dev") / "langgraph", "dev", "--config", config
            start("dev", port, *dev, "--no-browser", "--no-reload", "--server-log-level", "ERROR")
        else:
            environment |= {"STEPSTORE_DATABASE_URL": arena.url}
            api = sys.executable, "-m", "stepstore", "api", config
            start("api", port, *api, "--activity-per", per)
        yield f"http://{HOST}:{port}"
