"""The activity that has a whole run inside it, as with `activity_per="run"`."""

import asyncio
from contextlib import AsyncExitStack, suppress
from uuid import UUID

from temporalio import activity

from stepstore._util.text import name_digest
from stepstore.errors import FencedError, NodeLostError, UnavailableError
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import AttemptFence, RunRow
from stepstore.graphs.runner import options
from stepstore.graphs.runner.attempts import AttemptWatcher, current_run, require_wanted, stopped
from stepstore.graphs.runner.catalog import Served
from stepstore.graphs.runner.live_run import LiveRun
from stepstore.graphs.runner.run_writer import Outcome, RunWriter
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.runner.stored_run import StoredRun
from stepstore.graphs.workflow.contract import WHOLE_RUN
from stepstore.history_sink.attempt import current_attempt


async def run_whole(
    storage: GraphStorage, attempts: AttemptWatcher, served: Served, id: UUID
) -> tuple[RunRow, Outcome | None]:
    """Without an outcome, it has returned because this worker is stopping."""
    await require_wanted()
    started_at = activity.info().started_time
    # Taken first, so that the state that is loaded next is the last that any other loop wrote.
    if not (stored := await StoredRun.take_over(storage, id, started_at)):
        raise stopped()
    row = stored.row
    fence = AttemptFence(id, row.session, name_digest(WHOLE_RUN), started_at)
    if activity.info().attempt > 1 or row.status != "queued":
        await storage.query(repository.claim, fence)
    if attempt := current_attempt.get():
        attempt.meter.origin.graph_run = id
    writer = RunWriter(storage, row, current_run(), started_at)
    async with attempts.watched(fence), AsyncExitStack() as stack:
        try:
            if lost := too_many_losses(served, row.losses - 1):
                raise lost
            call = await stored.call(served.values)
            graph = await stack.enter_async_context(served.opened(call.config))
            call = call if graph is served else await stored.call(graph.values)
            state = await stored.state()
            live = LiveRun(storage, graph, writer, call, "run", state)
            live.start(None if state else await stored.input(graph.values))
        except UnavailableError:
            raise
        except Exception as error:
            return row, await writer.fail(served.values, error)
        stack.push_async_callback(live.close, record_steps=True)
        try:
            await _drive(live, fence)
        except (FencedError, UnavailableError):
            raise
        except Exception as error:
            return row, await writer.fail(served.values, error)
        if not live.outcome:
            await storage.query(repository.add_losses, id, writer.version, -1)
        return row, live.outcome


def too_many_losses(served: Served, losses: int) -> NodeLostError | None:
    if losses < options.most_lost(served.run_options):
        return None
    return NodeLostError(
        f"The run of {served.name!r} has lost its worker {losses} times since a node last ended. "
        "Go on with ainvoke(None, config) once the cause is found."
    )


async def _drive(live: LiveRun, fence: AttemptFence) -> None:
    shutdown = asyncio.ensure_future(activity.wait_for_worker_shutdown())
    shutdown.add_done_callback(lambda _: live.changed.set())
    try:
        while not live.outcome:
            await live.until_idle()
            live.changed.clear()
            starts_nodes = not shutdown.done()
            if live.needs_commit or live.can_start(starts_nodes):
                await live.commit(starts_nodes=starts_nodes)
            elif live.chunks:
                if not await _commit_comes_soon(live, starts_nodes):
                    batch, asks = live.chunks.take(), live.chunks.has_question
                    await live.storage.add_chunks(live.writer.context, fence, batch, asks)
            elif not (starts_nodes or live.running_here):
                return
            else:
                await live.changed.wait()
    finally:
        shutdown.cancel()


async def _commit_comes_soon(live: LiveRun, starts_nodes: bool) -> bool:
    """Let tokens gather, until they are due or a commit will take them along."""
    with suppress(TimeoutError):
        async with asyncio.timeout(live.chunks.seconds_to_gather()):
            while live.is_idle and not (live.needs_commit or live.can_start(starts_nodes)):
                live.changed.clear()
                await live.changed.wait()
    return not live.is_idle or live.needs_commit or live.can_start(starts_nodes)
