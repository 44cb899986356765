"""Takes a run back to its workflow's last plan, after a reset or a restore of Temporal.

Each checkpoint, pending write and step that a run stores bears the number of a plan: the loop's
that of the plan which follows, and a node's that of the plan which started it. So all that bears a
later number is from a time that Temporal no longer has.
"""

import zlib
from dataclasses import replace
from functools import partial
from uuid import uuid4

from stepstore.checkpoints import repository as checkpoints
from stepstore.checkpoints.records import sequence_of_plan
from stepstore.database import LONG, Connection
from stepstore.errors import FencedError
from stepstore.graph_runs import repository
from stepstore.graphs.runner.run_writer import RunState, RunWriter
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.workflow.contract import Advance, Result
from stepstore.history_sink import repository as steps
from stepstore.storage_driver.repository import lock_scope


def digest(result: Result) -> int:
    return zlib.crc32(result.data or b"")


async def follow_history(
    storage: GraphStorage, writer: RunWriter, request: Advance, latest: RunState
) -> RunState:
    """The state from which the run goes on."""
    plan = request.previous
    if not (plan and plan.state and (last := sequence_of_plan(plan.number))):
        return latest
    if not _has_gone_back(request, plan.number, latest):
        return latest
    row, version = writer.row, uuid4()
    state = replace(RunState.unpack(plan.state), number=latest.number)
    sealed = await storage.seal(row.namespace, row.thread, state.pack())

    async def undo(connection: Connection) -> None:
        await lock_scope(connection, row.session)
        if not await repository.replace_state(connection, row.id, writer.version, version, sealed):
            raise FencedError("This run was cancelled, or another worker has taken it over.")
        await steps.undo_graph_steps(connection, row.session, row.id, last)
        await checkpoints.undo_graph_run(connection, row.session, row.id, last)

    await storage.patiently(partial(storage.database.with_timeout(LONG).transact, undo))
    storage.threads.forget_messages()
    writer.version = version
    return state


def _has_gone_back(request: Advance, plan: int, latest: RunState) -> bool:
    """Whether Temporal lacks the end of an activity that the stored state has taken in."""
    if plan >= latest.number:
        return False
    # A failed workflow task is given the same results again. After a restore they are made anew.
    return plan < latest.confirmed or any(
        key in request.running or (key in request.results and digest(request.results[key]) != taken)
        for key, taken in latest.last_results.items()
    )
