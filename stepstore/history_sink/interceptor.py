"""The worker interceptor that records activities and tells the reconciler about runs."""

import asyncio
import time
from typing import Any
from uuid import UUID

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from stepstore.history_sink import oversize
from stepstore.history_sink.attempt import Attempt, current_attempt
from stepstore.history_sink.background import Background
from stepstore.history_sink.delivery import Heartbeats, deliver
from stepstore.history_sink.nodes import node_of
from stepstore.history_sink.places import RunRef
from stepstore.history_sink.sink import Sink
from stepstore.history_sink.values import join_arguments
from stepstore.settings import MAINTENANCE
from stepstore.storage_driver.handoff import handoff, retrieved_here

# A step that ends sooner costs one write and not two.
_SHOW_RUNNING_AFTER = 0.25


class HistoryInterceptor(Interceptor):
    def __init__(self, sink: Sink, background: Background) -> None:
        self._sink = sink
        self.background = background

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _ActivityRecorder(next, self._sink, self.background)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        sink, background = self._sink, self.background

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                self._watcher = _RunWatcher(outbound, sink, background)
                super().init(self._watcher)

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                try:
                    return await super().execute_workflow(input)
                finally:
                    # Also reached on eviction and in garbage collection, where no workflow API
                    # may be called. A needless prompt costs one look at the history.
                    background.from_thread(background.prompt, self._watcher.run.run_id)

        return Inbound


class _RunWatcher(WorkflowOutboundInterceptor):
    """Issues no command, so it can be added while runs are in flight."""

    def __init__(self, next: WorkflowOutboundInterceptor, sink: Sink, background: Background):
        super().__init__(next)
        info = next.info()
        self.run = RunRef(info.workflow_id, info.run_id, info.workflow_type)
        self._namespace = info.namespace
        self._sink = sink
        self._background = background
        self._session: str | None = None

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        node = node_of(input.activity, input.args[0]) if len(input.args) == 1 else None
        if node or self._sink.record_activities:
            session = (node and node.thread_id) or self._session or self.run.workflow_id
            if session != self._session:
                self._session = session
                self._background.from_thread(self._announce, session)
        if node:
            input = oversize.guard_input(input, self._sink.blobs.max_payload_size)
        return super().start_activity(input)

    def _announce(self, session: str) -> None:
        self._background.watch(self.run)
        if session != self.run.workflow_id:
            self._sink.blobs.hint(self._namespace, self.run.workflow_id, session)


class _ActivityRecorder(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, sink: Sink, background: Background):
        super().__init__(next)
        self._sink = sink
        self._background = background

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeats = Heartbeats(outbound)
        super().init(self._heartbeats)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        if info.is_local or not info.workflow_id:
            return (await self._execute(input, None))[0]
        node = node_of(info.activity_type, input.args[0]) if len(input.args) == 1 else None
        attempt = Attempt(self._sink, info, node)
        attempt.is_step = attempt.is_step and not info.activity_type.startswith(MAINTENANCE)
        # Never reset: the SDK stores the result in this task, after we have returned.
        handoff.set(attempt.handoff)
        current_attempt.set(attempt)
        announcer = None
        if attempt.is_step:
            self._background.watch(attempt.run)
            attempt.input = _input_of(input, info)
            announcer = _Announcer(attempt)
        try:
            result, payload, size = await self._execute(input, attempt)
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
            await deliver(attempt, payload, size, self._background.temporal)
        return result

    async def _execute(
        self, input: ExecuteActivityInput, attempt: Attempt | None
    ) -> tuple[Any, Payload, int]:
        """Run the activity. Returns what to hand the SDK, and the result's payload and size."""
        blobs, converter = self._sink.blobs, activity.payload_converter()
        if attempt and attempt.node:
            oversize.check_input(input.args[0])
        try:
            result = await super().execute_activity(input)
        except asyncio.CancelledError:
            # The SDK cancels an activity whose heartbeat it cannot store.
            if attempt and (refusal := attempt.handoff.refusal):
                raise oversize.final_failure(f"A heartbeat is too large. {refusal}") from None
            raise
        except Exception as error:
            of_namespace = blobs.converters.of(activity.info().namespace)
            if failure := oversize.oversized_error(error, of_namespace, blobs.max_payload_size):
                raise failure from None
            raise
        (payload,) = converter.to_payloads([result])
        size = oversize.check_result(payload, blobs.max_payload_size)
        return oversize.converted(converter, payload, result), payload, size


class _Announcer:
    """Writes the `running` row of a step that takes a while."""

    def __init__(self, attempt: Attempt) -> None:
        self._timer = attempt.loop.call_later(_SHOW_RUNNING_AFTER, self._start, attempt)

    def _start(self, attempt: Attempt) -> None:
        # Left to finish even after the step: cancelling a write costs its connection.
        task = attempt.loop.create_task(attempt.running())
        _announcements.add(task)
        task.add_done_callback(_announcements.discard)

    def stop(self) -> None:
        self._timer.cancel()


_announcements: set[asyncio.Task[None]] = set()


def _input_of(input: ExecuteActivityInput, info: activity.Info) -> Payload | UUID | None:
    """The blob that the input came from, or else the input as it is before the node changes it."""
    retrieved = retrieved_here().blobs
    if len(input.args) == 1 and len(retrieved) == 1 and not info.heartbeat_details:
        blob, size = retrieved[0]
        if not any(header.ByteSize() == size for header in input.headers.values()):
            return blob
    try:
        return join_arguments(activity.payload_converter().to_payloads(input.args))
    except Exception:  # A converter need not be able to write what it can read.
        return None


def _status_of(error: BaseException, attempt: Attempt) -> str:
    if not isinstance(error, asyncio.CancelledError | CancelledError):
        return "failed"
    details = activity.cancellation_details()
    late = time.monotonic() > attempt.handoff.deadline
    return "timed_out" if late or (details and details.timed_out) else "cancelled"
