"""Takes a thread back to where Temporal's history has it, after a reset or a restore of Temporal.

A run that is still open goes back to its workflow's last plan. Each checkpoint, pending write and
step that it stores has the number of a plan. What the loop stores has that of the next plan, and
what a node stores has that of the plan which started the node. All with a later number is undone.

Runs that had ended are kept, and a workflow that repeats them forks the thread from before them.
"""

import zlib
from dataclasses import replace
from functools import partial
from uuid import UUID, uuid4

from temporalio import activity

from stepstore._util.temporal import Namespace
from stepstore.checkpoints import repository as checkpoints
from stepstore.checkpoints.records import sequence_of_plan
from stepstore.database import LONG, Connection
from stepstore.errors import FencedError
from stepstore.graph_runs import repository
from stepstore.graphs.runner.attempts import current_run
from stepstore.graphs.runner.run_writer import CommittedState, RunWriter
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.workflow.contract import ActivityResult, Advance
from stepstore.history_sink import repository as steps
from stepstore.storage_driver.repository import lock_scope


def digest(result: ActivityResult) -> int:
    return zlib.crc32(result.data or b"")


async def follow_history(
    storage: GraphStorage, writer: RunWriter, request: Advance, latest: CommittedState
) -> CommittedState:
    """The state from which the run goes on."""
    plan = request.previous
    if not (plan and plan.state and plan.number and _has_gone_back(request, plan.number, latest)):
        return latest
    state = replace(CommittedState.unpack(plan.state), number=latest.number)
    await undo_after(storage, writer, plan.number, state.pack())
    return state


async def undo_after(
    storage: GraphStorage, writer: RunWriter, plan: int, state: bytes | None = None
) -> None:
    """Delete what a run has stored for later plans than this one, and give the run this `state`."""
    row, version, last = writer.row, uuid4(), sequence_of_plan(plan) or 0
    sealed = state and await storage.seal(row.namespace, row.thread, state)

    async def undo(connection: Connection) -> None:
        await lock_scope(connection, row.session)
        if not await repository.replace_state(connection, row.id, writer.version, version, sealed):
            raise FencedError("This run was cancelled, or another worker has taken it over.")
        await steps.undo_graph_steps(connection, row.session, row.id, last)
        await checkpoints.undo_graph_run(connection, row.session, row.id, last)

    await storage.patiently(partial(storage.database.with_timeout(LONG).transact, undo))
    storage.threads.forget_messages()
    writer.version = version


async def checkpoint_before_lost_calls(
    storage: GraphStorage, thread: str, previous: str | None
) -> str | None:
    """The checkpoint to fork from, where a restore has made a workflow continue as new again.

    The run that it first continued as is gone from Temporal, and this one repeats its calls.
    """
    if not previous:
        return None
    client, ref = activity.client(), current_run()
    runs = await storage.query(
        repository.since_workflow_run, client.namespace, thread, UUID(previous)
    )
    later = runs[1:]
    if not later or any(
        run.is_remote or run.workflow_id != ref.workflow_id or run.workflow_run == UUID(ref.run_id)
        for run in later
    ):
        return None
    # Temporal still has a run that was reset.
    temporal = Namespace(client.service_client, client.namespace)
    is_lost = await temporal.describe_run(ref.workflow_id, str(later[0].workflow_run)) is None
    return runs[0].checkpoint_id if is_lost else None


def _has_gone_back(request: Advance, plan: int, latest: CommittedState) -> bool:
    """Whether the stored state has used an activity's result that Temporal no longer has."""
    if plan >= latest.number:
        return False
    # A failed workflow task is given the same results again. After a restore they are made anew.
    return plan < latest.confirmed or any(
        key in request.running or (key in request.results and digest(request.results[key]) != taken)
        for key, taken in latest.last_results.items()
    )
