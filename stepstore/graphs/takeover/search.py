"""How a worker finds the old workflows of its task queue."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from temporalio.client import Client

from stepstore._util.concurrency import concurrently
from stepstore._util.temporal import DeniedError, Namespace, quoted
from stepstore._util.text import escape_id
from stepstore.errors import StepstoreError
from stepstore.graphs.takeover.old_workflow import WORKFLOW_TYPE

logger = logging.getLogger("stepstore")

_SECONDS_BEFORE_POLLING = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0


@asynccontextmanager
async def taking_over(
    client: Client, task_queue: str, take_over: Callable[[Client, str], Awaitable[object]]
) -> AsyncIterator[None]:
    """Look once before the worker polls, since it could only fail those workflows' tasks.

    Then look again now and then: Temporal lists a workflow late, and a backend of release 0.2 may
    still be starting some. Other task queues may belong to another store.
    """
    temporal, has_looked = Namespace(client.service_client, client.namespace), asyncio.Event()
    query = f"WorkflowType = '{WORKFLOW_TYPE}' AND ExecutionStatus = 'Running'"
    query += f" AND TaskQueue = {quoted(task_queue)}"

    async def contained(workflow_id: str) -> None:
        try:
            await take_over(client, workflow_id)
        except Exception as error:
            logger.warning(
                "Taking over %s from release 0.2 will be tried again: %s",
                escape_id(workflow_id),
                error,
                exc_info=not isinstance(error, StepstoreError),
            )

    async def look() -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                ids = [
                    each.execution.workflow_id
                    async for page in temporal.runs(query)
                    for each in page
                ]
                await concurrently(contained, ids, 4)
            except DeniedError as error:
                logger.warning("This worker cannot look for runs from release 0.2: %s", error)
                return
            except StepstoreError as error:
                logger.warning("Looking for runs from release 0.2 will be tried again: %s", error)
            finally:
                has_looked.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    looking = asyncio.create_task(look())
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(has_looked.wait(), _SECONDS_BEFORE_POLLING)
        yield
    finally:
        looking.cancel()
        await asyncio.wait([looking])
