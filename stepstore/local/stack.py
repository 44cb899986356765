"""The local servers as one unit, which several commands can share."""

import fcntl
import json
import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import filelock

from stepstore._util.concurrency import Progress, silent
from stepstore._util.settings import variable
from stepstore.local import programs, s3
from stepstore.local.process import HOST, free_ports
from stepstore.local.servers import Postgres, SeaweedFS, Temporal

BUCKET = "stepstore"
_USUAL_PORTS = {"postgres": 54329, "temporal": 7233, "ui": 8233, "s3": 8333}


class LocalStack:
    """Starts each server when asked. The last process to leave stops them, and their data stays."""

    def __init__(
        self, home: Path | None = None, *, usual_ports: bool = True, say: Progress = silent
    ) -> None:
        chosen = home or variable("STEPSTORE_HOME") or programs.default_home()
        self.home = Path(chosen).expanduser().absolute()
        self.postgres = Postgres(self.home)
        self.temporal = Temporal(self.home)
        self.seaweedfs = SeaweedFS(self.home)
        self._usual_ports = usual_ports
        self._say = say
        self._changing = filelock.FileLock(self.home / "changing.lock")
        self._open_files = ExitStack()
        self._state: dict[str, Any] = {}

    def __enter__(self) -> Self:
        programs.make_public_folder(self.home)
        with self._changing:
            self._users = self._open_files.enter_context((self.home / "users.lock").open("a"))
            fcntl.flock(self._users, fcntl.LOCK_SH)
            self._load()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changing, self._open_files:
            try:
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # Another process still holds its shared lock.
                return
            for server in (self.temporal, self.seaweedfs, self.postgres):
                server.stop()

    @property
    def database_url(self) -> str:
        login = f"{Postgres.USER}:{self._state['password']}"
        return f"postgresql://{login}@{HOST}:{self._state['postgres']}/postgres"

    @property
    def temporal_address(self) -> str:
        return f"{HOST}:{self._state['temporal']}"

    @property
    def temporal_ui(self) -> str:
        return f"http://{HOST}:{self._state['ui']}"

    @property
    def s3_url(self) -> str:
        return f"s3://{BUCKET}"

    @property
    def has_s3_data(self) -> bool:
        return (self.home / "seaweedfs").exists()

    @property
    def aws_environment(self) -> dict[str, str]:
        return s3.environment(
            self._state["s3"], self._state["access_key"], self._state["secret_key"]
        )

    def start_postgres(self) -> None:
        with self._changing:
            self._load()
            if not self.postgres.find():
                (port,) = self._claim_ports("postgres")
                self.postgres.launch(port, self._state["password"], self._say)

    def start_temporal(self) -> None:
        with self._changing:
            self._load()
            if not self.temporal.find():
                port, ui_port = self._claim_ports("temporal", "ui")
                self.temporal.launch(port, ui_port, self._say)

    def start_s3(self) -> None:
        with self._changing:
            self._load()
            if not self.seaweedfs.find():
                (port,) = self._claim_ports("s3")
                keys = self._state["access_key"], self._state["secret_key"]
                self.seaweedfs.launch(port, *keys, self._say)
                client = self.s3_client()
                if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                    client.create_bucket(Bucket=BUCKET)

    def s3_client(self) -> Any:
        return s3.client(self.aws_environment)

    def _claim_ports(self, *names: str) -> list[int]:
        """Reuse the previous ports where they are free, so that saved URLs keep working."""
        ports = free_ports([self._state[name] for name in names])
        self._state.update(zip(names, ports, strict=True))
        self._save()
        return ports

    def _load(self) -> None:
        try:
            self._state = json.loads((self.home / "stack.json").read_text())
        except FileNotFoundError:
            self._state = {
                **(_USUAL_PORTS if self._usual_ports else dict.fromkeys(_USUAL_PORTS, 0)),
                **{
                    name: secrets.token_hex(16) for name in ("password", "access_key", "secret_key")
                },
            }
            self._save()

    def _save(self) -> None:
        draft = self.home / "stack.json.new"
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(self._state, file)
        draft.replace(self.home / "stack.json")
