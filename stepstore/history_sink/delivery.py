"""Gets a finished activity's result to Temporal, also while the store is down.

The SDK runs an activity again if the driver fails to store its result, and stops heartbeats before
it calls the driver. So the result is stored here first, where it can wait and still go inline.
"""

import asyncio
import logging
import time
from functools import partial

from temporalio import activity
from temporalio.api.common.v1 import Payload

from stepstore._util.temporal import Namespace
from stepstore._util.text import first_line
from stepstore.database import Database
from stepstore.errors import StepstoreError
from stepstore.history_sink.attempt import RunningAttempt, seconds_allowed
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import FITS_INLINE, to_content
from stepstore.storage_driver.writer import BlobWriter

logger = logging.getLogger("stepstore")

HISTORY_BUDGET = 10 * 1024 * 1024
"""Results go inline only while a history stays below this. Temporal ends a run at 50 MiB."""
_LAST_SECONDS = 5.0


class Delivery:
    def __init__(
        self,
        database: Database,
        writer: BlobWriter,
        converters: Converters,
        temporal: Namespace,
        threshold: int,
    ) -> None:
        self._converters = converters
        self._database = database
        self._writer = writer
        self._temporal = temporal
        self._threshold = threshold

    async def deliver(self, attempt: RunningAttempt, payload: Payload, size: int) -> None:
        """Record the step and store its result, or else decide whether the result may go inline."""
        handoff = attempt.handoff
        is_small = size < self._threshold
        try:
            if attempt.is_step and await attempt.completed(payload, size):
                return
            # Temporal refuses a late result, so storing it would only leave garbage.
            if is_small or time.monotonic() > handoff.deadline:
                handoff.keep_inline = True
                return
            if await self._wait_for_store(attempt, payload):
                return
        except asyncio.CancelledError:
            # The node is done, and losing its result to a shutdown would only run it again. The
            # driver gets a short try, which must not hold the shutdown up.
            handoff.deadline = min(handoff.deadline, time.monotonic() + _LAST_SECONDS)
        handoff.keep_inline = is_small or await _history_has_room(
            self._temporal, attempt.info, size
        )

    async def _wait_for_store(self, attempt: RunningAttempt, payload: Payload) -> bool:
        info = attempt.info
        # Under a codec that needs a context, the driver stores the ciphertext. This only waits
        # until it can.
        is_opaque = self._converters.needs_context(info.namespace)
        content = b"reachable" if is_opaque else await to_content(payload)
        # Some time is kept back, in which the result can still reach Temporal inline.
        reserve = min(_LAST_SECONDS, seconds_allowed(info) / 4)
        seconds = attempt.handoff.deadline - reserve - time.monotonic()
        put = partial(self._writer.put, info.namespace, attempt.run.workflow_id, content)
        try:
            async with asyncio.timeout(seconds):
                blob = await self._database.with_retries(put, seconds)
        except Exception as error:
            logger.warning(
                "The result of activity %s of run %s is not stored: %s.",
                info.activity_id,
                attempt.run.run_id,
                "no answer in time" if isinstance(error, TimeoutError) else first_line(error),
            )
            return False
        attempt.handoff.committed = content, blob
        return True


async def _history_has_room(temporal: Namespace, info: activity.Info, size: int) -> bool:
    """Workers cannot agree without the store, so each open activity takes only an equal share."""
    if size >= FITS_INLINE:
        return False
    try:
        async with asyncio.timeout(_LAST_SECONDS):
            run = await temporal.describe_run(info.workflow_id or "", info.workflow_run_id or "")
    except (StepstoreError, TimeoutError):
        return False
    if run is None:
        return True  # The run is gone, and nothing should be stored for it.
    room = HISTORY_BUDGET - run.workflow_execution_info.history_size_bytes
    return size * max(1, len(run.pending_activities)) <= room
