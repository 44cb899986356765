"""The activity of a node, and how its failures reach Temporal."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from uuid import UUID

from langgraph.errors import is_invalid_resume
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from stepstore._util.text import from_bytes, name_digest
from stepstore.checkpoints.attempt_fence import fenced_attempt
from stepstore.errors import (
    ErasedError,
    FencedError,
    NodeLostError,
    StepstoreError,
    UnavailableError,
)
from stepstore.graph_runs import repository
from stepstore.graph_runs.payloads import TaskInput, TaskResult
from stepstore.graph_runs.records import AttemptFence
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.failures import as_message
from stepstore.graphs.runner import options
from stepstore.graphs.runner.attempts import AttemptWatcher, current_run, require_wanted, stopped
from stepstore.graphs.runner.catalog import RegisteredGraph, Served, Target
from stepstore.graphs.runner.dispatch import NO_SUCH_NODE
from stepstore.graphs.runner.heartbeats import current_heartbeats
from stepstore.graphs.runner.node import NodeRun
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.history_sink.content import describe_error

_OFFERS = 6
_BETWEEN_OFFERS = timedelta(seconds=1)


def no_such_node(given: TaskInput) -> ApplicationError:
    """In the middle of a deploy another worker may have it, so it is offered a few more times.

    Whatever its retry policy, the run's loop then decides. If that lacks the node too, the run fails.
    """
    return ApplicationError(
        f"This worker has no node {given.node!r} in {given.graph!r}",
        type=NO_SUCH_NODE,
        non_retryable=activity.info().attempt >= _OFFERS,
        next_retry_delay=_BETWEEN_OFFERS,
    )


@activity.defn(dynamic=True)
async def unknown_activity(arguments: Sequence[RawValue]) -> None:
    """The SDK calls this for any activity that the worker lacks, such as a removed node's."""
    if len(arguments) == 1 and (given := TaskInput.read(arguments[0].payload.data)):
        raise no_such_node(given)
    name = activity.info().activity_type
    raise ApplicationError(f"Activity {name} is not registered on this worker", type=NO_SUCH_NODE)


async def run_node(
    graphs: Mapping[str, Served], storage: GraphStorage, attempts: AttemptWatcher, given: TaskInput
) -> bytes:
    if not (given.run and given.key_in_plan):
        raise stopped()  # Release 0.2 scheduled it, and its run is taken over from its checkpoint.
    graph = graphs.get(given.graph)
    if not (isinstance(graph, RegisteredGraph) and (target := graph.targets.get(tuple(given.key)))):
        raise no_such_node(given)
    heartbeats, values, info = current_heartbeats.get(), graph.values, activity.info()
    run_id, thread = UUID(bytes=given.run), from_bytes(given.thread or b"")
    try:
        task = name_digest(given.key_in_plan)
        if not (found := await storage.query(repository.request_of, run_id, task)):
            raise stopped()
        session, request, has_written = found
        # After a restore of Temporal, even a first attempt may follow another.
        is_retry = info.attempt > 1 or has_written
        fence = AttemptFence(run_id, session, task, info.started_time, given.plan or 0)
        call = PrivatePart.unpack(values, await storage.unseal(info.namespace, thread, request))
        state = await storage.state_of(given)
        await require_wanted()
        if is_retry and not await storage.query(repository.claim, fence):
            raise stopped()
        if (lost := info.attempt - 1 - heartbeats.failures) >= options.most_lost(target.options):
            raise NodeLostError(
                f"The node {given.node!r} timed out or lost its worker {lost} times."
            )
        fenced_attempt.set(storage.fenced(current_run(), fence))
        enter = partial(storage.enter, info.namespace, thread, current_run(), info.scheduled_time)
        store_chunks = partial(storage.add_chunks, enter, fence)
        async with attempts.watched(fence):
            run = NodeRun(
                graph,
                target,
                given,
                state,
                call,
                storage,
                store_chunks,
                heartbeats.failures,
                is_retry,
            )
            result, error = await run.finish()
    except UnavailableError:
        raise
    except (ErasedError, FencedError):
        raise stopped() from None
    except StepstoreError as refusal:
        raise _failure(refusal, TaskResult(error=values.dump_error(refusal)), None) from None
    if error is None:
        return result.pack()
    delay = _delay(target, error, heartbeats.failures + 1)
    if delay is not None:
        heartbeats.note_failure()
    raise _failure(error, result, delay) from None


def _delay(target: Target, error: Exception, failures: int) -> timedelta | None:
    """When to try again: None for never, and zero to leave that to Temporal's policy."""
    if options.is_final(error):
        return None
    if target.retry_policies:
        return options.next_delay(target.retry_policies, error, failures)
    # The policy for all nodes has been applied to each task of an entrypoint.
    given = target.own_options if target.holds_tasks else target.options
    if not given.get("retry_policy") or is_invalid_resume(error):
        return None
    return (isinstance(error, ApplicationError) and error.next_retry_delay) or timedelta()


def _failure(error: Exception, result: TaskResult, delay: timedelta | None) -> ApplicationError:
    kind, message = describe_error(error)
    failure = ApplicationError(
        as_message(message),
        result.pack(),
        type=kind,
        non_retryable=delay is None,
        next_retry_delay=delay or None,
    )
    return failure.with_traceback(error.__traceback__)
