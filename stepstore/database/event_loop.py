"""A connection works only on the event loop that opened it."""

import asyncio
import threading

from stepstore.errors import ConfigurationError

_REOPEN = (
    "Make a Stepstore for each event loop, and use it there as `async with Stepstore(...) as "
    "store`, with its own Temporal client, checkpointer and remote graphs."
)


class LoopOwner:
    """The event loop that some connections belong to: the first one that claims them."""

    def __init__(self, fix: str = _REOPEN) -> None:
        self._fix = fix
        self._loop: asyncio.AbstractEventLoop | None = None
        self._claiming = threading.Lock()

    @property
    def is_gone(self) -> bool:
        """Whether that loop has stopped, so that its connections can only be dropped."""
        return self._loop is not None and not self._loop.is_running()

    def claim(self) -> None:
        """Raises on any other loop, before that can disturb a connection."""
        running = asyncio.get_running_loop()
        with self._claiming:
            self._loop = self._loop or running
        if self._loop is not running:
            state = (
                "still runs in another thread"
                if self._loop.is_running()
                else "has ended, as it does when `asyncio.run` returns"
            )
            raise ConfigurationError(
                "This store is used from a second event loop. Its connections belong to the "
                f"first, which {state}. {self._fix}"
            )
