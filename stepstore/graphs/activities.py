"""The activities of a worker's graphs, and how their failures reach Temporal."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from langgraph.errors import is_invalid_resume
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepstore.errors import NodeLostError, StepstoreError, UnavailableError, UnsendableError
from stepstore.graphs import options
from stepstore.graphs.catalog import RegisteredGraph, Target
from stepstore.graphs.failures import as_message
from stepstore.graphs.heartbeats import current_heartbeats
from stepstore.graphs.node import NodeRun
from stepstore.graphs.storage import GraphStorage
from stepstore.history_sink.content import describe_error
from stepstore.history_sink.graph_payloads import TaskInput, TaskResult


class NodeActivities:
    def __init__(self, graphs: Mapping[str, RegisteredGraph], storage: GraphStorage) -> None:
        self._graphs = graphs
        self._storage = storage
        self.names = {name for graph in graphs.values() for name in graph.activity_names}

    def definitions(self) -> list[Callable[..., Any]]:
        return [self._definition(name) for name in sorted(self.names)]

    def _definition(self, name: str) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def run_node(data: bytes) -> bytes:
            return await self._run(TaskInput.unpack(data))

        return run_node

    async def _run(self, given: TaskInput) -> bytes:
        graph = self._graphs.get(given.graph)
        if not (graph and (target := graph.targets.get(tuple(given.key)))):
            # In the middle of a deploy, another worker may have it.
            raise ApplicationError(f"This worker has no node {given.node!r} in {given.graph!r}")
        heartbeats, values = current_heartbeats.get(), graph.values
        try:
            if given.refusal:
                raise values.load_error(given.refusal)
            if (lost := activity.info().attempt - 1 - heartbeats.failures) >= options.most_lost(
                target.options
            ):
                raise NodeLostError(
                    f"The node {given.node!r} timed out or lost its worker {lost} times."
                )
            run = await NodeRun.prepare(graph, target, given, self._storage, heartbeats.failures)
            result, error = await run.finish()
        except UnavailableError:
            raise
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
    own = error if isinstance(error, ApplicationError) else None
    if isinstance(error, UnsendableError) or (own and own.non_retryable):
        return None
    if target.retry_policies:
        return options.next_delay(target.retry_policies, error, failures)
    if not target.options.get("retry_policy") or is_invalid_resume(error):
        return None
    return (own and own.next_retry_delay) or timedelta()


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
