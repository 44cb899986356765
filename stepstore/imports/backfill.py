"""Lists the messages and labels of sessions that release 0.1 stored, and indexes any older one.

It goes through each session's inputs and steps as a worker would have, so it can be repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from uuid import UUID

from stepstore._util.concurrency import Progress
from stepstore._util.text import name_digest
from stepstore.checkpoints import inputs, repository
from stepstore.checkpoints.changeset import Changeset
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Address, Query, Saved, StepNote
from stepstore.conversations.forms import message_lists
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import agent_in
from stepstore.database import LONG, Database, UnitOfWork
from stepstore.errors import BlobError, ConfigurationError, NotFoundError, VanishedError
from stepstore.history.reads import History
from stepstore.history.records import Step
from stepstore.history_sink import repository as steps
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.history_sink.recorded_input import stored_input
from stepstore.history_sink.recorder import Recorder
from stepstore.history_sink.rows import AttemptRow
from stepstore.imports.reindex import Reindex
from stepstore.sessions import repository as sessions
from stepstore.sessions.labels import DEFAULT_KEYS, Labels
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.scopes import Scopes
from stepstore.storage_driver.writer import BlobWriter
from stepstore.values.plain import typed_value

_Callers = set[tuple[str | None, str | None]]
"""The name and checkpoint id of each node seen so far.

Release 0.1 did not mark a task of the Functional API, but stored its caller's name as its graph.
"""


@dataclass
class BackfillReport:
    """What `store.backfill` did."""

    sessions: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """Why each session that is left for another try could not be read, by its id."""


class Backfill:
    def __init__(
        self,
        database: Database,
        scopes: Scopes,
        blobs: BlobReader,
        writer: BlobWriter,
        reader: ThreadReader,
        history: History,
        recorder: Recorder,
    ) -> None:
        self._database = database.with_timeout(LONG)
        self._scopes = scopes
        self._blobs = blobs
        self._writer = writer
        self._reader = reader
        self._history = history
        self._recorder = recorder
        self._reindex = Reindex(self._database, reader, history, recorder.policy)

    async def run(self, namespace: str, progress: Progress) -> BackfillReport:
        report = BackfillReport()
        async for session, before in sessions.unread_sessions(self._database, namespace):
            try:
                scope = await self._scopes.open(namespace, session.name, in_temporal=False)
                if before:
                    await self._list_messages(scope, before)
                await self._reindex.run(session, scope)
                await sessions.note_read(self._database, session.id)
                report.sessions += 1
            except (BlobError, NotFoundError, VanishedError) as error:
                if isinstance(error.__cause__, ConfigurationError):
                    raise error.__cause__ from None
                report.failures[session.name] = str(error)
            progress(f"{report.sessions:,} sessions")
        return report

    async def _list_messages(self, scope: Scope, before: datetime) -> None:
        times = await repository.written_at(self._database, scope.namespace, scope.name)
        times = {address: at for address, at in times.items() if at < before}
        starts = sorted(
            await self._input_checkpoints(scope, times), key=times.__getitem__, reverse=True
        )
        has_inputs = bool(starts)
        labels: list[Labels] = []
        callers: _Callers = set()

        async def add_inputs(until: datetime) -> None:
            while starts and times[starts[-1]] <= until:
                if saved := await self._load(scope, starts.pop()):
                    notes = inputs.stored_input_notes(saved, times[saved.address])
                    labels.append(await self._add_inputs(scope, saved, notes))

        async for step in self._history.stream(scope.name, namespace=scope.namespace, until=before):
            await add_inputs(step.started_at)
            if not step.task_path:
                callers.add((step.node, step.checkpoint_id))
            if not step.inherited_from_run_id:
                labels.append(await self._add_step(scope, step, has_inputs, callers))
        await add_inputs(before)
        head = max((each for each in times if not each.ns), key=lambda a: a.id, default=None)
        if head and (saved := await self._load(scope, head)):
            notes = inputs.stored_state_notes(saved, times[head])
            labels.append(await self._add_inputs(scope, saved, notes))

        current = (await self._history.session(scope.name, namespace=scope.namespace)).labels
        work = UnitOfWork()
        # A label that was set since the upgrade is newer than these, so it is not replaced.
        newer_keys = current.keys() - DEFAULT_KEYS
        calls = [{key: each[key] for key in each.keys() - newer_keys} for each in labels]
        await self._recorder.add_labels(work, scope, *calls)
        await work.commit(self._database)

    async def _input_checkpoints(
        self, scope: Scope, times: dict[Address, datetime]
    ) -> list[Address]:
        """Those among `times` that LangGraph wrote for a call's input."""
        found: list[Address] = []
        query = Query(scope.name, matches=lambda typed: typed_value(typed).get("source") == "input")
        while times and (page := await self._reader.page(scope.namespace, query)):
            found += [saved.address for saved in page if saved.address in times]
            query = replace(query, after=page[-1].address)
        return found

    async def _load(self, scope: Scope, address: Address) -> Saved | None:
        return next(iter(await self._reader.page(scope.namespace, Query.at(address))), None)

    async def _add_inputs(self, scope: Scope, saved: Saved, notes: Sequence[StepNote]) -> Labels:
        run = UUID(saved.saved_by) if saved.saved_by else name_digest(scope.namespace, scope.name)
        context = RunContext(scope, None, run)
        changeset = Changeset(self._writer.batch(), self._reader, self._recorder, context, None, {})
        document = await self._reader.document(scope.namespace, saved.address)
        await changeset.inputs(notes, document[1].blobs if document else ())
        await changeset.commit(UnitOfWork())
        return self._recorder.label_keys.of_config({"metadata": typed_value(saved.metadata)})

    async def _add_step(
        self, scope: Scope, step: Step, has_inputs: bool, callers: _Callers
    ) -> Labels:
        where = step._location
        node = Node(
            step.graph,
            step.node,
            step.step,
            step.task_path or None,
            step.checkpoint_ns or None,
            as_uuid(step.checkpoint_id),
            agent=agent_in(step.checkpoint_ns),
            is_task=bool(step.task_path) and (step.graph, step.checkpoint_id) in callers,
        )
        row = AttemptRow(
            where.run, where.key, step.attempt, scope.id, step.kind, step.status, step.started_at
        ).of(node)
        update = None if step.error else await self._history.delta(step)
        labels: Labels = {}
        if where.input:
            argument = await self._history.argument(step)
            keys = self._recorder.label_keys
            given = await stored_input(node if where.is_node else None, argument, keys, self._blobs)
            node_input, labels = given.node_input, given.labels
            if not has_inputs:
                await self._add_state(scope, row, step, node_input.state, given.opens)
        else:
            node_input = await self._input_of(scope, step, update)
        row.delta = step.delta
        with contained():
            await self._recorder.add_stored_update(row, scope, update, node_input)
        if row.messages:
            work = UnitOfWork()
            steps.add_stored_messages(work, row)
            await work.commit(self._database)
        return labels

    async def _add_state(
        self, scope: Scope, at: AttemptRow, step: Step, state: object, opens: bool
    ) -> None:
        row, remember = await self._recorder.row_for_state(at, scope, state, 0, opens=opens)
        if row:
            row.input, row.codec_context = step._location.input, step._location.codec_context
            work = UnitOfWork()
            steps.add_saver_steps(work, [row])
            await work.commit(self._database)
        remember()

    async def _input_of(self, scope: Scope, step: Step, update: object) -> NodeInput:
        """The state that a step's node was given, to tell which messages of its update are new.

        A lone message from an assistant or a tool is always new, so for most steps none is loaded.
        """
        lists = message_lists(update)
        if all(
            len(each.items) == 1 and "user" not in [m.role for m in each.read(0)] for each in lists
        ):
            return NodeInput()
        address = Address(scope.name, step.checkpoint_ns, step.checkpoint_id or "")
        saved = await self._load(scope, address)
        if saved and step.kind == "update":
            saved = await self._load(scope, replace(address, id=saved.parent_id or ""))
        if not saved:
            return NodeInput()
        before, after = inputs.input_of_checkpoint(saved).state, None
        if next_id := await repository.checkpoint_after(self._database, step):
            after = await self._load(scope, replace(address, id=next_id))
        if not after or after.address == saved.address:
            return NodeInput(before)
        # Only the graph knows its reducers, but the next checkpoint shows what they did.
        sizes = {each.path: len(each.items) for each in message_lists(before)}
        grown = {
            each.path: len(each.items)
            for each in message_lists(inputs.input_of_checkpoint(after).state)
        }
        appended = [
            each.path[0]
            for each in lists
            if each.path and grown.get(each.path, 0) >= sizes.get(each.path, 0) + len(each.items)
        ]
        return NodeInput(before, appended if all(each.path in grown for each in lists) else None)
