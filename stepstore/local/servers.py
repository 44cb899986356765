"""How each local server is set up and started."""

import json
import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from stepstore._util.concurrency import Progress
from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError
from stepstore.local import programs
from stepstore.local.process import HOST, ServerProcess, free_ports, listening


def unprivileged() -> dict[str, Any]:
    """Options that make `subprocess` run a program as `nobody`, if we are root."""
    if not programs.is_root():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _succeeds(*command: object) -> bool:
    return subprocess.run([str(word) for word in command], capture_output=True).returncode == 0


class Postgres(ServerProcess):
    USER = "stepstore"
    stop_signal = signal.SIGINT

    def __init__(self, home: Path) -> None:
        super().__init__(home, "postgres")
        self.data = home / "postgres"

    def launch(self, port: int, password: str, say: Progress) -> None:
        binaries = programs.install(programs.POSTGRES, say)
        if not self.data.exists():
            self._create(binaries, password)
        self.start(
            [binaries / "postgres", "-D", self.data, "-h", HOST, "-p", port, "-k", ""],
            lambda: (
                listening(port)
                and _succeeds(binaries / "pg_isready", "-h", HOST, "-p", port, "-U", self.USER)
            ),
            **unprivileged(),
        )

    def _create(self, binaries: Path, password: str) -> None:
        # It is built in another folder and then renamed, so an interruption leaves no broken one.
        staging = self.data.with_name("postgres.new")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        (staging / "password").write_text(password)
        owner = unprivileged()
        if owner:
            for path in (staging, staging / "password"):
                os.chown(path, owner["user"], owner["group"])
        options = f"-U {self.USER} -A scram-sha-256 -E UTF8 --no-locale".split()
        paths = ["-D", str(staging / "data"), "--pwfile", str(staging / "password")]
        done = subprocess.run(
            [str(binaries / "initdb"), *options, *paths], capture_output=True, cwd="/", **owner
        )
        if done.returncode:
            cause = first_line(Exception(done.stderr.decode(errors="replace")))
            raise ConfigurationError(
                f"Cannot create the local Postgres: {cause}. "
                "Set STEPSTORE_HOME to a folder that every user may enter."
            )
        (staging / "data").rename(self.data)
        shutil.rmtree(staging)


class Temporal(ServerProcess):
    def __init__(self, home: Path) -> None:
        super().__init__(home, "temporal")
        self._data = home / "temporal"
        self.is_tuned = True
        """With its default settings, the server holds each task back by about 50 ms."""
        self.settings: list[str] = []
        """More of the server's dynamic configuration, each as `key=value`."""

    def launch(self, port: int, ui_port: int, say: Progress) -> None:
        temporal = programs.install(programs.TEMPORAL, say) / "temporal"
        self._data.mkdir(mode=0o700, exist_ok=True)
        options = f"server start-dev --ip {HOST} --port {port} --ui-port {ui_port}".split()
        # SQLite's default journal syncs several files for each of the server's many commits.
        options += ["--sqlite-pragma", "journal_mode=WAL"]
        for processor in ("transfer", "timer") if self.is_tuned else ():
            options += ["--dynamic-config-value", f"history.{processor}ProcessorMaxPollRPS=5000"]
        # Deleting a workflow waits for these queues' acknowledgements, by default for up to a minute.
        for processor in ("transfer", "visibility"):
            setting = f'history.{processor}ProcessorUpdateAckInterval="250ms"'
            options += ["--dynamic-config-value", setting]
        for setting in self.settings:
            options += ["--dynamic-config-value", setting]
        describe = f"operator namespace describe -n default --address {HOST}:{port}".split()
        isolated = ["--disable-config-env", "--disable-config-file"]
        self.start(
            [temporal, *options, "--db-filename", self._data / "temporal.db"],
            lambda: listening(port) and _succeeds(temporal, *describe, *isolated),
        )


class SeaweedFS(ServerProcess):
    # It is killed after this. Otherwise it can wait a long time for components that have stopped.
    stop_seconds = 3

    def __init__(self, home: Path) -> None:
        super().__init__(home, "seaweedfs")
        self._data = home / "seaweedfs"

    def launch(self, port: int, access_key: str, secret_key: str, say: Progress) -> None:
        weed = programs.install(programs.SEAWEEDFS, say) / "weed"
        self._data.mkdir(mode=0o700, exist_ok=True)
        identity = {
            "name": "stepstore",
            "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        (self._data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        inner = ["master.port", "volume.port", "filer.port"]
        inner += [f"{name}.grpc" for name in (*inner, "s3.port")]
        ports = free_ports([port] + [0] * len(inner))[1:]
        options = (
            f"server -ip={HOST} -ip.bind={HOST} -s3 -s3.port={port} -s3.port.iceberg=0 "
            "-master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=1000 "
            "-volume.preStopSeconds=0 -volume.minFreeSpace=100MiB"
        ).split()
        self.start(
            [
                weed,
                *options,
                *(f"-{name}={number}" for name, number in zip(inner, ports, strict=True)),
                f"-dir={self._data}",
                f"-s3.config={self._data / 's3.json'}",
            ],
            lambda: listening(port),
            env={
                "PATH": os.defpath,
                # One volume at a time for a bucket, where the default is seven.
                "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
                # Without signing keys, its inner HTTP ports would serve any local user.
                "WEED_JWT_SIGNING_KEY": secret_key,
                "WEED_JWT_FILER_SIGNING_KEY": secret_key,
                "WEED_JWT_FILER_SIGNING_READ_KEY": secret_key,
            },
        )
