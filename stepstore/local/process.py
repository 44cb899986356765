"""A server process that any stepstore command can find, wait for and stop."""

import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from random import SystemRandom
from typing import Any

import psutil

from stepstore.errors import UnavailableError

HOST = "127.0.0.1"
# Below those that the system gives to outgoing connections, which could take one during a restart.
_PORTS = range(10_000, 32_768)
_STARTS = 3


def free_ports(wanted: Sequence[int]) -> list[int]:
    """The wanted ports, with any free port in place of one that is taken or is 0."""
    ports = []
    with ExitStack() as held:
        for choice in wanted:
            for port in filter(None, [choice, *SystemRandom().sample(_PORTS, 100)]):
                with suppress(OSError):
                    held.enter_context(socket.create_server((HOST, port)))
                    ports.append(port)
                    break
            else:
                raise UnavailableError(f"Cannot find a free port on {HOST}.")
    return ports


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class ServerProcess:
    stop_signal = signal.SIGTERM
    stop_seconds = 20

    def __init__(self, home: Path, name: str) -> None:
        self._name = name
        self._pid_file = home / f"{name}.pid"
        self._log = home / f"{name}.log"
        self._child: subprocess.Popen[bytes] | None = None

    def find(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            pid, created = self._pid_file.read_text().split()
            process = psutil.Process(int(pid))
            # The start time tells our process from a later one with the same id.
            ours = abs(process.create_time() - float(created)) < 2
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def start(self, command: Sequence[object], ready: Callable[[], bool], **options: Any) -> None:
        for _ in range(_STARTS):
            if self._try(command, ready, options):
                return
            # Temporal chooses its inner ports anew each time, and another process may get there first.
            if b"already in use" not in self._log.read_bytes().lower():
                break
        raise UnavailableError(f"The local {self._name} did not start. See {self._log}.")

    def _try(self, command: Sequence[object], ready: Callable[[], bool], options: Any) -> bool:
        with self._log.open("wb") as log:
            self._child = child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._log.parent,
                # Keeps Ctrl-C from the server, which the command needs while it shuts down.
                start_new_session=True,
                **options,
            )
        self._pid_file.write_text(f"{child.pid} {psutil.Process(child.pid).create_time()}")
        deadline = time.monotonic() + 90
        while not ready():
            if child.poll() is not None or time.monotonic() > deadline:
                self.stop()
                return False
            time.sleep(0.05)
        return True

    def stop(self) -> None:
        if process := self.find():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(self.stop_signal)
                deadline = time.monotonic() + self.stop_seconds
                while self.find() and time.monotonic() < deadline:
                    time.sleep(0.02)
                if self.find():
                    process.kill()
        if self._child:
            self._child.wait()
        self._pid_file.unlink(missing_ok=True)
