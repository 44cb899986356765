"""Builds a step's rows from Temporal's history, where the worker's own are missing or wrong."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    PayloadConverter,
    WorkflowSerializationContext,
)

from stepstore._util.concurrency import compute
from stepstore._util.settings import MAINTENANCE
from stepstore._util.text import first_line
from stepstore.database import UnitOfWork
from stepstore.errors import BlobError, ConfigurationError, StepstoreError
from stepstore.graph_runs.payloads import TaskInput
from stepstore.history_sink.agent_plugins import (
    TOOL_HEADER,
    agent_node,
    may_be_agent_node,
    named_after_model,
    requested_model,
)
from stepstore.history_sink.content import NewContent, describe_error
from stepstore.history_sink.copy_policy import CopyPolicy, contained
from stepstore.history_sink.events import Activity, status_of
from stepstore.history_sink.nodes import Node, is_graph_node, node_of, outcome_of
from stepstore.history_sink.recorded_input import stored_input
from stepstore.history_sink.rows import AttemptRow
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import RunContext, RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.codecs import CODEC_SETTING
from stepstore.storage_driver.reader import BlobReader
from stepstore.usage.ledger import add_rebuilt_calls
from stepstore.usage.meter import Caller, Meter
from stepstore.values.plain import join_arguments, payload_value, typed_value


class Rebuilder:
    def __init__(
        self,
        sessions: SessionRegistry,
        new_content: NewContent,
        policy: CopyPolicy,
        reader: BlobReader,
        label_keys: LabelKeys,
        namespace: str,
        converter: Callable[[], DataConverter],
    ) -> None:
        self._sessions = sessions
        self._new_content = new_content
        self._policy = policy
        self._reader = reader
        self._label_keys = label_keys
        self._namespace = namespace
        self._converter = converter
        self._ordinary_types: LRUCache[str, bool] = LRUCache(1000)

    async def identify(
        self, run: RunRef, activity: Activity, all_activities: bool
    ) -> tuple[Node | None, Payload] | None:
        """The node, if it is one, and the input of an activity. None if it is not a step."""
        name = activity.scheduled.activity_type.name
        # The plugin names its activities graph.node or module.task.
        may_be_node = "." in name and name not in self._ordinary_types
        headers = activity.scheduled.header.fields
        may_be_agents = may_be_agent_node(name) or TOOL_HEADER in headers
        if not (may_be_node or may_be_agents or all_activities) or name.startswith(MAINTENANCE):
            return None
        converter = self._converter().with_context(self._context(run, activity))
        arguments = await _decode(converter, activity.scheduled.input.payloads)
        node = argument = None
        if may_be_node and len(arguments) == 1:
            argument = payload_value(arguments[0], converter.payload_converter)
            node = node_of(name, argument)
        # A subgraph's routers are no step, but may share their activity's name with a node.
        if node is None and not TaskInput.read(argument):
            self._ordinary_types[name] = True
        if node is None and may_be_agents:
            first = payload_value(arguments[0], converter.payload_converter) if arguments else None
            node = agent_node(run.workflow_type, name, first, headers)
        return (node, join_arguments(arguments)) if node or all_activities else None

    async def enter(self, run: RunRef, node: Node | None, begun: datetime) -> RunContext:
        session = node.session(run.workflow_id) if node else None
        return await self._sessions.enter(self._namespace, session, run, begun=begun, at=begun)

    async def was_removed(self, run: RunRef, activity: Activity, node: Node | None) -> bool:
        """Whether the activity's session was pruned or erased after it had been scheduled."""
        session = node.session(run.workflow_id) if node else None
        return await self._sessions.was_removed(
            self._namespace, session, run, activity.scheduled_at
        )

    async def accepted(
        self, run: RunRef, activity: Activity, attempt: int, node: Node | None, given: Payload
    ) -> AttemptRow:
        """The row of the attempt that ended an activity. Its blobs are stored on return."""
        assert activity.status
        run_context = await self.enter(run, node, activity.scheduled_at)
        row = AttemptRow(
            run=run_context.run,
            key=activity.key,
            attempt=attempt,
            session=run_context.session.id,
            kind="activity",
            status=activity.status,
            started_at=activity.started_at or activity.scheduled_at,
            ended_at=activity.ended_at,
            inherited_from=UUID(activity.inherited_from) if activity.inherited_from else None,
        ).of(step := node or Node(run.workflow_type, activity.scheduled.activity_type.name))
        work = UnitOfWork()
        context = self._context(run, activity)
        converter = self._converter().with_context(context)
        values = converter.payload_converter
        content = self._new_content(row, run_context, context)
        await content.set_input(given, node)
        # The step is worth having even if its input cannot be read.
        received = None
        with suppress(BlobError, ConfigurationError), contained():
            argument = await compute(given.ByteSize(), payload_value, given, values)
            received = await stored_input(node, argument, self._label_keys, self._reader)
            await content.add_input(received)
        if activity.status == "completed":
            for result in await _decode(converter, activity.ended.result.payloads[:1]):
                data = result.data  # Each read of the field copies it.
                size = len(data)
                await content.set_result(result, size, is_graph_node(node))
                # Without the input, old responses would pass for new ones.
                if received and not row.inherited_from and b"usage" in data:
                    old = [received.node_input.state, *await self._readable_by(argument)]
                    meter = await compute(
                        size + given.ByteSize(), self._meter, row, step, old, result, values
                    )
                    row.of(named_after_model(step, meter))
                    await add_rebuilt_calls(work, meter, run_context)
        elif failure := getattr(activity.ended, "failure", None):
            await content.set_error(*await _describe(converter, failure))
        await content.commit(work)
        return row

    async def _readable_by(self, argument: Any) -> list[Any]:
        """What a node can read beside its input: an entrypoint's last result, a sent tool's state."""
        if not (task := TaskInput.read(argument)):
            return []
        stored = [task.setting] if task.setting else []
        if task.argument:
            with suppress(BlobError):
                stored += (await task.values(self._reader.contents)).values()
        return await compute(sum(len(data) for _, data in stored), list, map(typed_value, stored))

    def _meter(
        self,
        row: AttemptRow,
        step: Node,
        given: list[Any],
        result: Payload,
        values: PayloadConverter,
    ) -> Meter:
        """The model calls that a result shows. They count only if the worker has recorded none."""
        at, model = row.ended_at or row.started_at, requested_model(step)
        origin = Caller(
            self._namespace, step.graph, step.name, row.key, row.attempt, lambda: at, None, model
        )
        origin.graph_run, origin.agent = step.graph_run, step.agent
        meter = Meter(origin, given, lambda _: None)
        value = payload_value(result, values)
        meter.read_result(outcome_of(value)[1] if is_graph_node(step) else value)
        meter.end(failed=False)
        return meter

    async def missing(
        self, run: RunRef, activity: Activity, accepted: AttemptRow, recorded: Collection[int]
    ) -> list[AttemptRow]:
        """Rows for earlier attempts that left none. History tells only how the last one failed."""
        if accepted.inherited_from:
            return []
        made = []
        for attempt in set(range(1, accepted.attempt)).difference(recorded):
            row = dataclasses.replace(
                accepted,
                attempt=attempt,
                status="failed",
                started_at=activity.scheduled_at,
                ended_at=None,
                result=None,
                delta=None,
                delta_complete=True,
                words=None,
                messages=[],
                error=None,
            )
            if attempt == accepted.attempt - 1 and activity.started:
                failure = activity.started.last_failure
                converter = self._converter().with_context(self._context(run, activity))
                row.status = status_of(failure)
                kind, message = await _describe(converter, failure)
                await self._policy.copy_error(row, self._namespace, kind, message)
            made.append(row)
        return made

    async def run_error(self, run: RunRef, failure: Failure, is_open: bool) -> str:
        """What SQL may show of the failure of a run or, if that `is_open`, of its workflow task."""
        # These two say only that something within them failed.
        wrappers = "activity_failure_info", "child_workflow_execution_failure_info"
        while failure.WhichOneof("failure_info") in wrappers and failure.HasField("cause"):
            failure = failure.cause
        # Its details may have been offloaded, and are not needed.
        failure = Failure.FromString(failure.SerializeToString())
        failure.ClearField("cause")
        if failure.HasField("application_failure_info"):
            failure.application_failure_info.ClearField("details")
        context = WorkflowSerializationContext(self._namespace, run.workflow_id)
        try:
            kind, message = await _describe(self._converter().with_context(context), failure)
        except Exception:  # A codec that this process lacks must not keep the run from closing.
            kind, message = failure.application_failure_info.type or "Error", failure.message
        kind = f"Workflow task failing with {kind}" if is_open else kind
        return await self._policy.error_text(self._namespace, kind, message)

    def _context(self, run: RunRef, activity: Activity) -> ActivitySerializationContext:
        scheduled = activity.scheduled
        return ActivitySerializationContext(
            namespace=self._namespace,
            activity_id=scheduled.activity_id,
            activity_type=scheduled.activity_type.name,
            activity_task_queue=scheduled.task_queue.name,
            workflow_id=run.workflow_id,
            workflow_type=run.workflow_type,
            is_local=False,
        )


async def _decode(converter: DataConverter, payloads: Sequence[Payload]) -> list[Payload]:
    try:
        values = await converter.decode(payloads, [RawValue] * len(payloads)) if payloads else []
    except Exception as error:
        cause = error.__cause__ or error  # The SDK wraps a driver's errors.
        if isinstance(cause, StepstoreError):
            raise cause from None
        raise ConfigurationError(
            f"Cannot decode a payload in Temporal's history ({first_line(cause)}). "
            f"Set {CODEC_SETTING} to the workers' converter, with its codec and drivers."
        ) from error
    return [value.payload for value in values]


async def _describe(converter: DataConverter, failure: Failure) -> tuple[str, str]:
    return describe_error(
        await converter.decode_failure(Failure.FromString(failure.SerializeToString()))
    )
