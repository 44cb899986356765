"""The worker interceptor that records activities and tells the reconciler about runs."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import DefaultPayloadConverter
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    SignalChildWorkflowInput,
    SignalExternalWorkflowInput,
    StartActivityInput,
    StartChildWorkflowInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from stepstore._util.heartbeats import Heartbeats
from stepstore._util.settings import MAINTENANCE
from stepstore.conversations import tool_runs
from stepstore.history_sink import agent_plugins, oversize
from stepstore.history_sink.attempt import RunningAttempt, current_attempt
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.delivery import Delivery
from stepstore.history_sink.events import STOPPED
from stepstore.history_sink.nodes import Node, is_graph_node, node_of
from stepstore.history_sink.reconciler_loop import ReconcilerLoop
from stepstore.history_sink.recorded_input import add_deep_agents_note, add_note, recorded_input_of
from stepstore.sessions.hints import SessionHints
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import RunRef, StepStatus
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.handoff import arrival, handoff
from stepstore.values.plain import join_arguments

C = TypeVar(
    "C",
    StartActivityInput,
    StartChildWorkflowInput,
    SignalChildWorkflowInput,
    SignalExternalWorkflowInput,
)

# A step that ends sooner costs one write and not two.
_SHOW_RUNNING_AFTER = 0.25


class HistoryInterceptor(Interceptor):
    """Serves the workers of one namespace."""

    def __init__(
        self,
        new_attempt: Callable[[activity.Info, Node | None], RunningAttempt],
        delivery: Delivery,
        reconciler: ReconcilerLoop,
        hints: SessionHints,
        converters: Converters,
        label_keys: LabelKeys,
        *,
        record_activities: bool,
        max_payload_size: int,
    ) -> None:
        self._reconciler = reconciler
        settings = label_keys, record_activities, max_payload_size
        self._new_watcher = partial(_RunWatcher, reconciler, hints, converters, *settings)
        self._new_recorder = partial(
            _ActivityRecorder, new_attempt, delivery, reconciler, converters, *settings
        )

    def reconciling(self) -> AbstractAsyncContextManager[None]:
        """Keeps the reconciler running beside a worker."""
        return self._reconciler.running()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return self._new_recorder(next)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        new_watcher, reconciler = self._new_watcher, self._reconciler

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                self._watcher = new_watcher(outbound)
                super().init(self._watcher)

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                try:
                    return await super().execute_workflow(input)
                finally:
                    # Also reached on eviction and in garbage collection, where no workflow API
                    # may be called. A needless prompt costs one look at the history.
                    reconciler.from_thread(reconciler.prompt, self._watcher.run.run_id)

        return Inbound


class _RunWatcher(WorkflowOutboundInterceptor):
    """Issues no command, so it can be added while runs are in flight."""

    def __init__(
        self,
        reconciler: ReconcilerLoop,
        hints: SessionHints,
        converters: Converters,
        label_keys: LabelKeys,
        record_activities: bool,
        max_payload_size: int,
        next: WorkflowOutboundInterceptor,
    ) -> None:
        super().__init__(next)
        info = next.info()
        self.run = RunRef(info.workflow_id, info.run_id, info.workflow_type)
        self._namespace = info.namespace
        own = converters.of(info.namespace).payload_converter_class
        self._has_default_converter = own is DefaultPayloadConverter
        self._reconciler = reconciler
        self._hints = hints
        self._label_keys = label_keys
        self._record_activities = record_activities
        self._limit = max_payload_size
        self._session: str | None = None
        self._tools: set[str] = set()

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        self._tools |= agent_plugins.offered_tools(input.activity, input.args)
        if input.activity in self._tools:
            input.headers = {**input.headers, agent_plugins.TOOL_HEADER: Payload()}
        add_deep_agents_note(input.activity, input.args, self._label_keys)
        node = _node_of(self.run.workflow_type, input.activity, input)
        if node or self._record_activities:
            session = (node and node.thread_id) or self._session or self.run.workflow_id
            if session != self._session:
                self._session = session
                self._reconciler.from_thread(self._announce, session)
        if is_graph_node(node) and not isinstance(
            input.args[0], bytes
        ):  # `store.graphs` checks its own.
            add_note(input.args[0], self._label_keys)
            input = oversize.guard_input(input, self._limit, self._has_default_converter)
        return super().start_activity(_without_replayed_payloads(input))

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        return await super().start_child_workflow(_without_replayed_payloads(input))

    async def signal_child_workflow(self, input: SignalChildWorkflowInput) -> None:
        await super().signal_child_workflow(_without_replayed_payloads(input))

    async def signal_external_workflow(self, input: SignalExternalWorkflowInput) -> None:
        await super().signal_external_workflow(_without_replayed_payloads(input))

    def _announce(self, session: str) -> None:
        self._reconciler.watch(self.run)
        if session != self.run.workflow_id:
            self._hints.add(self._namespace, self.run.workflow_id, session)


def _without_replayed_payloads(command: C) -> C:
    """Temporal compares no arguments on replay and sends none, so they need not be stored again.

    This interceptor is the last to see a command, so no other notices.
    """
    if not workflow.unsafe.is_replaying():
        return command
    try:
        workflow.payload_converter().to_payloads(command.args)
    except Exception:  # The SDK raised this the first time, and the workflow may have caught it.
        return command
    return dataclasses.replace(command, args=[])


class _ActivityRecorder(ActivityInboundInterceptor):
    def __init__(
        self,
        new_attempt: Callable[[activity.Info, Node | None], RunningAttempt],
        delivery: Delivery,
        reconciler: ReconcilerLoop,
        converters: Converters,
        label_keys: LabelKeys,
        record_activities: bool,
        max_payload_size: int,
        next: ActivityInboundInterceptor,
    ) -> None:
        super().__init__(next)
        self._new_attempt = new_attempt
        self._delivery = delivery
        self._reconciler = reconciler
        self._converters = converters
        self._label_keys = label_keys
        self._record_activities = record_activities
        self._limit = max_payload_size

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeats = Heartbeats(outbound)
        super().init(self._heartbeats)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        if not info.workflow_id:
            return (await self._execute(input, None))[0]
        if info.is_local:
            return (await self._metered(input, self._new_attempt(info, None)))[0]
        node = _node_of(info.workflow_type, info.activity_type, input)
        attempt = self._new_attempt(info, node)
        if self._record_activities and not info.activity_type.startswith(MAINTENANCE):
            attempt.is_step = True
        # Never reset: the SDK stores the result in this task, after we have returned.
        handoff.set(attempt.handoff)
        current_attempt.set(attempt)
        announcer = None
        if attempt.is_step:
            self._reconciler.watch(attempt.run)
            agent_plugins.make_rereadable(info.activity_type, input.args)
            attempt.input = _input_of(input)
            with contained():
                attempt.recorded_input = recorded_input_of(
                    node, input.args, self._label_keys, activity.payload_converter()
                )
                attempt.meter.set_input(attempt.recorded_input.node_input.state)
            announcer = _Announcer(attempt)
        try:
            result, payload, size = await self._metered(input, attempt)
        except (Exception, asyncio.CancelledError) as error:
            if attempt.is_step:
                with self._heartbeats.continued():
                    await attempt.failed(error, _status_of(error, attempt))
            raise
        finally:
            if announcer:
                announcer.stop()
        attempt.handoff.node_ended = True
        with self._heartbeats.continued():
            await self._delivery.deliver(attempt, payload, size)
        return result

    async def _metered(
        self, input: ExecuteActivityInput, attempt: RunningAttempt
    ) -> tuple[Any, Payload, int]:
        try:
            with attempt.meter.running(), tool_runs.watching(attempt.tool_runs):
                outcome = await self._execute(input, attempt)
        except (Exception, asyncio.CancelledError):
            with self._heartbeats.continued():
                await attempt.end_calls(failed=True)
            raise
        # The activity is done, and losing its result to a shutdown would only run it again.
        with suppress(asyncio.CancelledError), self._heartbeats.continued():
            await attempt.end_calls(failed=False)
        return outcome

    async def _execute(
        self, input: ExecuteActivityInput, attempt: RunningAttempt | None
    ) -> tuple[Any, Payload, int]:
        """Run the activity. Returns what to hand the SDK, and the result's payload and size."""
        converter = activity.payload_converter()
        if attempt and is_graph_node(attempt.node):
            oversize.check_input(input.args[0])
        try:
            result = await super().execute_activity(input)
        except asyncio.CancelledError:
            # The SDK cancels an activity whose heartbeat it cannot store.
            if attempt and (refusal := attempt.handoff.refusal):
                raise oversize.final_failure(f"A heartbeat is too large. {refusal}") from None
            raise
        except Exception as error:
            of_namespace = self._converters.of(activity.info().namespace)
            if failure := oversize.oversized_error(error, of_namespace, self._limit):
                raise failure from None
            raise
        if attempt and attempt.is_step:
            attempt.meter.read_result(result)
        (payload,) = converter.to_payloads([result])
        size = oversize.check_result(payload, self._limit)
        return oversize.converted(converter, payload, result), payload, size


class _Announcer:
    """Writes the `running` row of a step that takes a while."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._timer = attempt.loop.call_later(_SHOW_RUNNING_AFTER, self._start, attempt)

    def _start(self, attempt: RunningAttempt) -> None:
        # Left to finish even after the step: cancelling a write costs its connection.
        task = attempt.loop.create_task(attempt.running())
        _announcements.add(task)
        task.add_done_callback(_announcements.discard)

    def stop(self) -> None:
        self._timer.cancel()


_announcements: set[asyncio.Task[None]] = set()


def _node_of(
    workflow_type: str | None, activity_type: str, input: StartActivityInput | ExecuteActivityInput
) -> Node | None:
    first = input.args[0] if input.args else None
    node = node_of(activity_type, first) if len(input.args) == 1 else None
    return node or agent_plugins.agent_node(workflow_type, activity_type, first, input.headers)


def _input_of(input: ExecuteActivityInput) -> Payload | UUID | None:
    """The blob that the input came from, or else the input as it is before the node changes it."""
    # A dynamic activity gets its arguments as one list, which may be empty.
    if len(input.args) == 1 and input.args != [[]] and (blob := arrival().blob):
        return blob
    try:
        return join_arguments(activity.payload_converter().to_payloads(input.args))
    except Exception:  # A converter need not be able to write what it can read.
        return None


def _status_of(error: BaseException, attempt: RunningAttempt) -> StepStatus:
    is_stopped = isinstance(error, ApplicationError) and error.type == STOPPED
    if not (is_stopped or isinstance(error, asyncio.CancelledError | CancelledError)):
        return "failed"
    details = activity.cancellation_details()
    late = time.monotonic() > attempt.handoff.deadline
    return "timed_out" if late or (details and details.timed_out) else "cancelled"
