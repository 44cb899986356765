"""Puts a workflow's call of `stepstore.graph` in its thread's queue."""

from datetime import timedelta
from uuid import UUID

from temporalio import activity

from stepstore._util.concurrency import in_thread
from stepstore._util.text import name_digest
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import NewRun, RunRow
from stepstore.graphs.call import make_call
from stepstore.graphs.runner.attempts import current_run
from stepstore.graphs.runner.rewinding import checkpoint_before_lost_calls
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.workflow.contract import NewCall

_KEEP_CHUNKS = timedelta(hours=24)


async def enqueue(storage: GraphStorage, id: UUID, new: NewCall) -> tuple[RunRow, bool]:
    """The run, and whether it is that of an earlier call with the same run id."""
    queue, client, ref = storage.queue, activity.client(), current_run()
    call = await in_thread(
        make_call, new.values, new.graph, new.method, new.input, new.config, new.options
    )
    thread = ref.workflow_id if call.thread is None else call.thread
    while earlier := await queue.get(id):
        # A workflow task that failed has made this call already, or with this id another.
        if earlier.thread == thread and await queue.is_same_call(earlier, call.graph, call.input):
            return earlier, False
        await queue.end(earlier, "rolled_back")
        id = name_digest(id.hex)
    if call.thread is not None:
        first = await storage.query(repository.first_in_queue, client.namespace, thread)
        is_own = first and not first.is_remote and first.workflow_run == UUID(ref.run_id)
        if first and is_own and first.id not in new.awaited:
            await queue.end(first, "cancelled")
        given = call.private.config
        if "checkpoint_id" not in given["configurable"] and (
            start := await checkpoint_before_lost_calls(storage, thread, new.continued_from)
        ):
            config = given | {"configurable": given["configurable"] | {"checkpoint_id": start}}
            call = await in_thread(
                make_call, new.values, new.graph, new.method, new.input, config, new.options
            )
    run = NewRun(
        id,
        call.name or str(id),
        call.graph,
        call.method,
        own_ns=f"call:{id}" if call.thread is None else None,
        workflow_id=ref.workflow_id,
        workflow_run=UUID(ref.run_id),
        task_queue=None,
        streamed=call.streamed,
        keep=_KEEP_CHUNKS,
    )
    row = await queue.submit(
        client,
        thread,
        run,
        call.input,
        call.request,
        if_busy=call.if_busy,
        config={**call.private.config, "context": call.private.context},
    )
    return row, row.id != id
