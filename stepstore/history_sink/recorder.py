"""Adds a session's labels, inputs and messages to the statement that writes a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from stepstore._util.text import name_digest
from stepstore.conversations import record
from stepstore.conversations.listing import digest, fingerprint, new_messages
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.tool_runs import ToolRuns
from stepstore.conversations.unrecorded import UnrecordedMessages
from stepstore.database import Database, UnitOfWork
from stepstore.history_sink.copy_policy import CopyPolicy, contained
from stepstore.history_sink.details import DetailsWriter
from stepstore.history_sink.rows import AttemptRow, distinct_key
from stepstore.sessions import label_repository
from stepstore.sessions.labels import LabelKeys, Labels
from stepstore.sessions.records import InputKind
from stepstore.storage_driver.records import Scope


class Recorder:
    """Its methods take the `pending` rows, which go before a row in the same commit."""

    def __init__(self, database: Database, policy: CopyPolicy, label_keys: LabelKeys) -> None:
        self.policy = policy
        self.label_keys = label_keys
        self.details = DetailsWriter(database)
        self._database = database
        self._unrecorded = UnrecordedMessages(database)

    def forget(self) -> None:
        """Some messages that this process has stored are gone again."""
        self._unrecorded.clear()

    async def add_labels(self, work: UnitOfWork, session: Scope, *calls: Labels) -> None:
        """The labels of each of some `calls`, oldest first."""
        sources = {key: self.label_keys.source(key) for labels in calls for key in labels}
        if "default" in sources.values() and await self.policy.hides_content(session.namespace):
            sources = {key: source for key, source in sources.items() if source != "default"}
        if sources:
            label_repository.label_from_config(work, session.id, calls, sources)

    async def add_update(
        self,
        row: AttemptRow,
        session: Scope,
        update: Any,
        size: int,
        node_input: NodeInput,
        pending: Sequence[AttemptRow] = (),
    ) -> bool:
        """Fill a row from an update or an input. Returns whether its delta is the exact value."""
        exact = await self.policy.copy_update(row, session, update, size, node_input)
        if row.messages:
            await record.link_edits(self._database, row, pending)
            self._unrecorded.note(session, row.messages)
        return exact

    async def add_stored_update(
        self, row: AttemptRow, session: Scope, update: Any, node_input: NodeInput
    ) -> None:
        """The same for a row that has its delta already."""
        await self.policy.copy_messages(row, session, update, node_input)
        await record.link_edits(self._database, row, ())
        self._unrecorded.note(session, row.messages)

    async def row_for_edited_calls(
        self, at: AttemptRow, session: Scope, calls: Any, pending: Sequence[AttemptRow]
    ) -> AttemptRow:
        """A row, with no blob yet, for the `calls` that ran with other arguments in the step `at`."""
        row = input_row(at, "carried")
        row.key, row.step = input_key("ran", at.key, at.started_at.isoformat()), None
        await self.policy.copy_update(row, session, calls, 0, NodeInput(appended=["messages"]))
        await record.link_runs(self._database, row, pending)
        return row

    async def row_for_state(
        self,
        at: AttemptRow,
        session: Scope,
        state: Any,
        size: int,
        pending: Sequence[AttemptRow] = (),
        *,
        opens: bool,
    ) -> tuple[AttemptRow | None, Callable[[], None]]:
        """A row for the messages in a state that are not on record, and a call for its commit.

        The row has no blob yet. If the state `opens` a graph's run, it is that graph's input.
        """
        with contained():
            new = await self._unrecorded.find(session, at, state, size, pending, opens=opens)
            if not (opens or new.equals_before):
                return None, new.remember
            row = input_row(at, "input" if opens else "carried")
            # Parallel nodes and retries see the same state, and so write the same row.
            found = () if opens else new_messages(new.selection)
            fingerprints = (
                new.endings if opens else [fingerprint(session, n.message) for n in found]
            )
            row.key = input_key(row.kind, str(at.checkpoint_id or at.key), *map(str, fingerprints))
            await self.policy.copy_state(row, session, state, size, new.selection)
            for message, equals in zip(row.messages, new.equals_before, strict=False):
                message.kind = "seen"
                if equals is not None and not message.id:
                    # Another writer that finds it in another state gives it the same identity.
                    message.identity = digest(session, f"{message.fingerprint} {equals}")
            if new.answered_at:
                row.started_at = row.ended_at = new.answered_at - timedelta(microseconds=1)
                row.checkpoint_id = None  # Otherwise it would be placed with that superstep.
            return row, new.remember
        return None, lambda: None


def add_durations(row: AttemptRow, session: Scope, runs: ToolRuns) -> None:
    """Give each result in a step's messages the time that its tool took."""
    took = {digest(session, run.call_id): run.duration for run in runs.values() if run.call_id}
    for tool in (tool for message in row.messages for tool in message.tools) if took else ():
        if tool.kind == "result":
            tool.duration = took.get(tool.call)


def input_row(at: AttemptRow, kind: InputKind) -> AttemptRow:
    """A row that is no step, for what was given at the start of `at`."""
    row = AttemptRow(at.run, at.key, 1, at.session, kind, "completed", at.started_at, at.started_at)
    place = ("graph", "step", "path", "checkpoint_ns", "checkpoint_id")
    kept = (*place, "write_sequence", "graph_run", "loaded_at", "agent", "author")
    return replace(row, **{name: getattr(at, name) for name in kept})


def input_key(kind: str, *parts: str) -> str:
    return distinct_key(kind, name_digest(*parts).hex[:16])
