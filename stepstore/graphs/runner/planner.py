"""Advances a run for its workflow, and says what that is to start next.

Postgres has the run's last state, and the workflow the last one that reached Temporal's history.
Where they differ, the workflow task that made the later one has failed, and the run goes on from
that. Only if an activity has ended since has Temporal gone back in time, by a reset or a restore.
Then the run goes back too.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from stepstore.errors import ConfigurationError, FencedError, StepstoreError, UnavailableError
from stepstore.graph_runs import repository
from stepstore.graph_runs.payloads import Answer, Plan, Request
from stepstore.graph_runs.records import RunRow
from stepstore.graphs.failures import as_message
from stepstore.graphs.outcomes import missing_output
from stepstore.graphs.runner import options, rewinding, state, whole_run
from stepstore.graphs.runner.attempts import current_run
from stepstore.graphs.runner.catalog import RegisteredGraph, Served
from stepstore.graphs.runner.enqueuing import enqueue
from stepstore.graphs.runner.live_run import LiveRun
from stepstore.graphs.runner.live_runs import LiveRuns
from stepstore.graphs.runner.run_writer import Outcome, RunWriter
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.runner.stored_run import StoredRun
from stepstore.graphs.values import Values
from stepstore.graphs.workflow.contract import (
    SUPERSEDED,
    WHOLE_RUN,
    ActivityArguments,
    Advance,
    Stop,
)
from stepstore.upstream.temporal import workflow_task_of
from stepstore.usage.meter import current_meter
from stepstore.values.plain import typed_value
from stepstore.values.serializer import StrictSerializer

RUN_ACTIVITY, WAIT_ACTIVITY = "stepstore.run", "stepstore.wait"

_SECONDS_AT_ONCE = 1.0
"""After this long, no more nodes start in the local activity, since it holds up a workflow task."""
_CHUNK_BYTES_AT_ONCE = 4 * 1024 * 1024
_TIMER_SLACK = 0.02
_WAITING = options.for_whole_run({"heartbeat_timeout": timedelta(seconds=30)})
_PLAIN_VALUES = Values(StrictSerializer(()))


def graph_named(graphs: Mapping[str, Served], name: object) -> Served:
    if not isinstance(name, str) or name not in graphs:
        raise ConfigurationError(
            f"This worker has no graph {name!r}, only {', '.join(map(repr, graphs))}. "
            "Add it to store.graphs({...})."
        )
    return graphs[name]


class Planner:
    def __init__(
        self,
        graphs: Mapping[str, Served],
        storage: GraphStorage,
        live_runs: LiveRuns,
        on_end: Callable[[RunRow], None],
    ) -> None:
        self._graphs = graphs
        self._storage = storage
        self._live_runs = live_runs
        self._on_end = on_end

    async def advance(self, request: Advance) -> Plan:
        id, only_follows = request.run, bool(request.previous and request.previous.only_follows)
        if request.new:
            try:
                graph_named(self._graphs, request.new.graph)
                row, only_follows = await enqueue(self._storage, id, request.new)
            except UnavailableError:
                raise
            except Exception as error:
                return _last_plan(id, Outcome.of_error(_PLAIN_VALUES, error), with_answer=True)
            id = row.id
        async with self._live_runs.lock(id):
            while True:
                try:
                    plan = await self._advance(id, request, only_follows)
                except FencedError:
                    continue  # The next pass loads the run's row, which says what has happened.
                return replace(plan, only_follows=only_follows or None)

    async def stop(self, request: Stop) -> Plan:
        storage, id = self._storage, request.run
        self._live_runs.drop(self._live_runs.take(id))
        await storage.query(repository.ask_to_stop, id, "cancelled")
        row = await storage.queue.get(id)
        if not request.have_ended:
            return Plan(id.bytes)
        if row and row.stop and not row.has_ended:
            await storage.queue.end(row, row.stop)
            self._on_end(row)
            row = await storage.queue.get(id)
        return _last_plan(id, await self._outcome_of(row), with_answer=not (row and row.is_remote))

    async def _advance(self, id: UUID, request: Advance, only_follows: bool) -> Plan:
        live = self._live_runs.take(id)
        if live and (request.previous is None or live.number != request.previous.number):
            # After continue-as-new, the row shows whether no other worker has been at it.
            row = await self._storage.queue.get(id)
            if request.previous or not (
                row and row.version == live.writer.version and not row.stop
            ):
                live = self._live_runs.drop(live)  # type: ignore[func-returns-value]
        if live and not only_follows:
            return await self._with_loop(live, request)
        if live:
            self._live_runs.keep(live)
        stored = await StoredRun.load(self._storage, id)
        if stored is None or stored.row.has_ended:
            row = stored.row if stored else None
            outcome = await self._outcome_of(row, as_owner=not only_follows)
            return await self._ended(id, request, outcome)
        row = stored.row
        if only_follows:
            return self._waiting(row, request, "end")
        if row.stop:
            return Plan(id.bytes, is_stopping=True)
        if not row.has_turn:
            return self._waiting(row, request, "turn")
        writer = RunWriter(self._storage, row, current_run(), _task_started())
        try:
            opened = await self._open(stored, writer, request)
        except (FencedError, UnavailableError, _SupersededError):
            raise
        except Exception as error:
            opened = await writer.fail(_PLAIN_VALUES, error)
        if isinstance(opened, Outcome):
            self._on_end(row)
            return await self._ended(id, request, opened)
        return opened if isinstance(opened, Plan) else await self._with_loop(opened, request)

    async def _open(
        self, stored: StoredRun, writer: RunWriter, request: Advance
    ) -> LiveRun | Plan | Outcome:
        storage, row = self._storage, stored.row
        served = graph_named(self._graphs, row.graph)
        if row.method == "update_state":
            async with served.opened((await stored.call(served.values)).config) as graph:
                call, values = await stored.call(graph.values), await stored.input(graph.values)
                return await state.update(storage, graph, writer, call, values)
        latest = await stored.state()
        # A run ends in the way in which it began, also if a deploy has changed `activity_per`.
        is_whole = (latest or served).activity_per == "run" or WHOLE_RUN in request.running
        if is_whole or not isinstance(served, RegisteredGraph) or served.entrypoint:
            return await self._as_one_activity(served, row, request)
        if row.advanced_at and row.advanced_at > writer.taken_at:
            raise _SupersededError
        latest = latest and await rewinding.follow_history(storage, writer, request, latest)
        live = LiveRun(storage, served, writer, await stored.call(served.values), "node", latest)
        context = contextvars.copy_context()
        context.run(current_meter.set, None)  # The loop outlives this activity's meter.
        context.run(live.start, None if latest else await stored.input(served.values))
        return live

    async def _as_one_activity(self, served: Served, row: RunRow, request: Advance) -> Plan:
        key, plan = WHOLE_RUN, Plan(row.id.bytes)
        if (ended := request.results.get(key)) and ended.error:
            # Count a lost worker here, since no attempt may have got far enough to count it.
            await self._storage.query(repository.add_losses, row.id, row.version, 1)
            if (error := whole_run.too_many_losses(served, row.losses)) is not None:
                raise error
        plan.drop = sorted(request.running - {key}) or None
        if key not in request.running and request.room:
            entrypoint = isinstance(served, RegisteredGraph) and served.entrypoint
            name = f"{served.name}.{entrypoint.name}" if entrypoint else RUN_ACTIVITY
            given = Request(row.graph, "run", run=row.id.bytes).pack()
            chosen = {"summary": row.graph} | options.for_whole_run(served.run_options)
            _start(plan, request, {key: (name, ActivityArguments(given, chosen))})
        return plan

    def _waiting(self, row: RunRow, request: Advance, until: str) -> Plan:
        plan = Plan(row.id.bytes)
        if not request.running:
            given = Request(row.graph, until, run=row.id.bytes).pack()
            _start(plan, request, {"wait": (WAIT_ACTIVITY, ActivityArguments(given, _WAITING))})
        return plan

    async def _with_loop(self, live: LiveRun, request: Advance) -> Plan:
        live.writer.ref, live.writer.taken_at = current_run(), _task_started()
        live.set_clock(request.now)
        try:
            try:
                plan = await self._plan(live, request)
            except (FencedError, UnavailableError):
                raise
            except Exception as error:
                live.outcome = await live.writer.fail(live.graph.values, error)
        except BaseException:
            self._live_runs.drop(live)
            raise
        if live.outcome:
            self._live_runs.drop(live)
            self._on_end(live.row)
            return await self._ended(live.row.id, request, live.outcome)
        self._live_runs.keep(live)
        return plan

    async def _plan(self, live: LiveRun, request: Advance) -> Plan:
        results, number = dict(request.results), live.number
        lost = [key for key, each in results.items() if each.error]
        yield_at = time.monotonic() + _SECONDS_AT_ONCE
        plan, has_chunks = Plan(live.row.id.bytes), False
        while not live.outcome:
            await live.until_idle()
            if delivered := live.activities.deliver(results):
                live.confirmed = max(live.confirmed, *(each.plan for each in delivered))
                live.last_results = {
                    key: rewinding.digest(each)
                    for key, each in request.results.items()
                    if key not in results
                }
                continue
            # A workflow that reads the chunks may stop at any of them, so nothing starts meanwhile.
            has_chunks = has_chunks or (request.position is not None and bool(live.chunks))
            starts_nodes = not has_chunks and time.monotonic() < yield_at
            if live.needs_commit or live.chunks or live.can_start(starts_nodes):
                unwanted = request.running - live.activities.open.keys()
                await live.commit(starts_nodes=starts_nodes, closed=[*lost, *unwanted])
                continue
            if (seconds := live.next_deadline()) is not None and seconds <= 0:
                await asyncio.sleep(_TIMER_SLACK)
                continue
            if live.number == number and not await self._may_go_on(live):
                raise FencedError("The run has moved on without this loop.")
            await self._read_chunks(plan, request)
            handed = await live.activities.hand_out(
                request.running, 0 if plan.chunks else request.room
            )
            if live.is_idle and not live.needs_commit:
                _start(plan, request, handed)
                plan.number, plan.state = live.number, live.state
                plan.drop = sorted(request.running - live.activities.open.keys()) or None
                plan.wait = (
                    0 if plan.chunks or live.has_waiters else seconds and seconds + _TIMER_SLACK
                )
                break
        return plan

    async def _may_go_on(self, live: LiveRun) -> bool:
        row = await self._storage.queue.get(live.row.id)
        return bool(row and row.version == live.writer.version and not (row.stop or row.has_ended))

    async def _read_chunks(self, plan: Plan, request: Advance) -> bool:
        """Returns whether it has read to the end."""
        plan.chunks, plan.position, size = None, None, 0
        position, id = request.position, UUID(bytes=plan.run)
        while position is not None and (batches := await self._storage.streams.read(id, position)):
            for at, chunks in batches:
                plan.chunks, position = [*(plan.chunks or ()), *chunks], at + 1
                plan.position = position
                size += sum(len(data[1]) for _, _, data in chunks)
                if size > _CHUNK_BYTES_AT_ONCE:
                    return False
        return True

    async def _ended(self, id: UUID, request: Advance, outcome: Outcome) -> Plan:
        plan = Plan(id.bytes, wait=0)
        if not await self._read_chunks(plan, request):
            return plan
        last = _last_plan(id, outcome, with_answer=request.wants_output)
        return replace(last, chunks=plan.chunks, position=plan.position)

    async def _outcome_of(self, row: RunRow | None, *, as_owner: bool = False) -> Outcome:
        if row is None or row.output is None:
            outcome = Outcome.of_error(_PLAIN_VALUES, missing_output(row))
            return replace(outcome, status=row.status) if row and not row.is_cleared else outcome
        if as_owner and row.workflow_run != UUID(current_run().run_id):
            reopened = StepstoreError(
                "A reset has reopened a run that had ended, and its config and context went with its "
                "end. To go on with its thread, call ainvoke(None, config)."
            )
            return Outcome.of_error(_PLAIN_VALUES, reopened)
        answer = Answer.unpack(await self._storage.patiently(self._storage.reader.read, row.output))
        described: Any = answer.error and typed_value(answer.error)
        return Outcome(row.status, answer, described and (described["name"], described["message"]))


class _SupersededError(ApplicationError):
    def __init__(self) -> None:
        super().__init__(
            "A later attempt has superseded this workflow task.",
            type=SUPERSEDED,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        )


def _task_started() -> datetime:
    return workflow_task_of(activity.info())[1] or datetime.now(UTC)


def _start(
    plan: Plan, request: Advance, handed: Mapping[str, tuple[str, ActivityArguments]]
) -> None:
    request.activities.update({key: each for key, (_, each) in handed.items()})
    plan.start = [
        (key, name, int(each.options["cancellation_type"])) for key, (name, each) in handed.items()
    ] or None


def _last_plan(id: UUID, outcome: Outcome, *, with_answer: bool) -> Plan:
    if with_answer:
        return Plan(id.bytes, status=outcome.status, answer=outcome.answer.pack())
    failure = outcome.error and (outcome.error[0], as_message(outcome.error[1]))
    return Plan(id.bytes, status=outcome.status, failure=failure)
