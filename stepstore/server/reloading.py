"""Keeps an app's API running in a process of its own, and replaces that when the app changes."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import watchfiles

from stepstore._util.concurrency import Progress
from stepstore.server.config import AppConfig, beside
from stepstore.server.loading import source_folders


class Reloader:
    """The socket stays open, and the old process serves until the new one is ready."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        listener: socket.socket,
        say: Progress,
    ) -> None:
        self._command = command
        self._environment = environment
        self._listener = listener
        self._say = say
        self._processes: list[asyncio.subprocess.Process] = []
        self._lines = ExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        _drain(self._processes)
        try:
            for process in self._processes:
                await process.wait()
        finally:
            for process in self._processes:
                with suppress(ProcessLookupError):
                    process.kill()
            self._lines.close()

    async def start(self) -> bool:
        """False if the new process has failed, and has said why."""
        earlier = self._processes = [each for each in self._processes if each.returncode is None]
        # The process says on this line that it is ready, and stops if the line closes.
        own_end, other_end = socket.socketpair()
        self._lines.callback(own_end.close)
        own_end.setblocking(False)
        with other_end:
            passed = self._listener.fileno(), other_end.fileno()
            # In a session of its own, Ctrl-C reaches it only once, through this process.
            process = await asyncio.create_subprocess_exec(
                *self._command,
                "--inherited",
                *map(str, passed),
                env=self._environment,
                pass_fds=passed,
                start_new_session=True,
            )
        self._processes = [*earlier, process]
        if not await asyncio.get_running_loop().sock_recv(own_end, 1):
            return False
        _drain(earlier)
        return True

    async def watch(self, file: Path, config: AppConfig, stop: asyncio.Event) -> None:
        named = {file, *([beside(file, config.env)] if isinstance(config.env, str) else [])}
        is_source = watchfiles.PythonFilter()
        folders = {*source_folders(file, config), *(each.parent for each in named)}
        async for changes in watchfiles.awatch(
            *filter(Path.is_dir, folders),
            watch_filter=lambda change, path: is_source(change, path) or Path(path) in named,
            stop_event=stop,
            ignore_permission_denied=True,
        ):
            self._say(f"{min(path for _, path in changes)} has changed. Reloading.")
            is_ready = await self.start()
            self._say("Reloaded." if is_ready else "The earlier code is still being served.")


def _drain(processes: Sequence[asyncio.subprocess.Process]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            process.terminate()
