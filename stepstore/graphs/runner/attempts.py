"""Starts an attempt only if it is still wanted, and cancels it as soon as it is not."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from stepstore.database import Database
from stepstore.errors import FencedError, StepstoreError
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import AttemptFence
from stepstore.graphs.runner.heartbeats import current_heartbeats
from stepstore.history_sink.events import STOPPED
from stepstore.sessions.records import RunRef
from stepstore.upstream.temporal import activity_canceller

_POLL_SECONDS = 0.25
_CLOCK_SKEW = timedelta(seconds=1)


def stopped() -> ApplicationError:
    return ApplicationError(
        "Its run was cancelled, or no longer wants this attempt.",
        type=STOPPED,
        non_retryable=True,
        category=ApplicationErrorCategory.BENIGN,
    )


def current_run() -> RunRef:
    info = activity.info()
    return RunRef(info.workflow_id or "", info.workflow_run_id or "", info.workflow_type)


async def require_wanted() -> None:
    """The SDK takes tasks while the event loop is blocked, and starts them however late.

    Temporal may have timed this one out and sent its retry, so it is asked if there is any doubt.
    """
    info = activity.info()
    limit = min(filter(None, (info.heartbeat_timeout, info.start_to_close_timeout)), default=None)
    if limit is None or -_CLOCK_SKEW < datetime.now(UTC) - info.started_time < limit / 2:
        return
    handle = activity.client().get_async_activity_handle(task_token=info.task_token)
    try:
        await handle.heartbeat(*current_heartbeats.get().details)
    except AsyncActivityCancelledError:
        raise stopped() from None
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise stopped() from None


class AttemptWatcher:
    """Temporal tells of a cancellation only in the answer to a heartbeat, which takes seconds."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._running: dict[AttemptFence, Callable[[], None]] = {}
        self._poller: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def watched(self, fence: AttemptFence) -> AsyncIterator[None]:
        """Cancel the current activity when its fence moves."""
        task, tell_threads = asyncio.current_task(), activity_canceller()
        assert task

        def cancel() -> None:
            tell_threads()
            task.cancel()

        self._running[fence] = cancel
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll(), context=contextvars.Context())
        try:
            yield
        except FencedError:
            raise stopped() from None
        except asyncio.CancelledError:
            if fence in self._running or activity.cancellation_details():
                raise
            task.uncancel()
            raise stopped() from None
        finally:
            self._running.pop(fence, None)

    async def close(self) -> None:
        if self._poller and self._poller.cancel():
            await asyncio.wait([self._poller])

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._running:
                return
            with suppress(StepstoreError):
                for fence in await repository.shut_out(self._database, list(self._running)):
                    if cancel := self._running.pop(fence, None):
                        cancel()
