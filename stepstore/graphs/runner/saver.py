"""The checkpointer of a run's own loops."""

import builtins
import secrets
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from stepstore.checkpoints.base import RecordSaver, next_version
from stepstore.checkpoints.records import Put, Query, Saved, Writes
from stepstore.errors import ConfigurationError, UnsendableError
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import StepKind
from stepstore.upstream import saver_hooks
from stepstore.upstream.langgraph import setting

Change = Put | Writes
C = TypeVar("C", Put, Writes)


class LoopSaver(RecordSaver):
    """It only collects changes. The run commits them when all its loops stand still."""

    wants_graph_types = False

    def __init__(
        self,
        graph: RegisteredGraph,
        label_keys: LabelKeys,
        read: Callable[[Query], Awaitable[list[Saved]]],
        now: Callable[[], datetime],
        kind: StepKind,
    ) -> None:
        super().__init__(())
        self.serde, self._serves_graph = graph.values.serde, True
        self.registered_name, self.only_labels = graph.name, label_keys
        self.changes: list[Change] = []
        self.refusal: UnsendableError | None = None
        """Why a change could not be serialized. None is collected after that one."""
        self.in_activities: set[str] = set()
        """The unfinished tasks whose steps their activities record."""
        self.known_empty: set[str] = set()
        """The checkpoint namespaces that there is no need to load."""
        self._values = graph.values
        self._read = read
        self._clock = now
        self._kind = kind

    def take(self) -> list[Change]:
        changes, self.changes = self.changes, []
        return changes

    def step_of(self, config: Any, task: Any, writes: Sequence[tuple[str, Any]]) -> Writes | None:
        """The step of a task whose writes no checkpoint keeps."""
        with setting(saver_hooks.checkpoint_writer, saver_hooks.CheckpointWriter(task=task)):
            change = self._writes_of(config, writes, task.id)
        change.is_only_a_step = True
        return change if change.step else None

    def note_step_start(self, config: Any, at: datetime) -> None:
        self._step_began[self.thread_of(config)] = at

    def most_queued_puts(self) -> None:
        return None

    def freeze_put(self, *arguments: Any) -> Put:
        return self._collect(self._put_of(*arguments))

    def freeze_writes(self, *arguments: Any) -> Writes:
        return self._collect(self._writes_of(*arguments))

    def get_next_version(self, current: str | None, channel: None) -> str:
        return next_version(current, secrets.token_hex(4))

    def _put_of(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Put:
        try:
            put = super()._put_of(config, checkpoint, metadata, new_versions)
        except TypeError as error:
            self._refuse(checkpoint["channel_values"], "The graph's state", error)
        self.known_empty.discard(put.address.ns)
        return put

    def _writes_of(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> Writes:
        try:
            change = super()._writes_of(config, writes, task_id, task_path)
        except TypeError as error:
            name = getattr(saver_hooks.current_writer().task, "name", None)
            self._refuse(dict(writes), f"The update of the node {name!r}", error)
        change.repeats_result = task_id in self.in_activities
        return change

    def _refuse(self, value: Any, what: str, error: Exception) -> NoReturn:
        self.refusal = self.refusal or self._values.refusal(value, what, error)
        raise self.refusal from error

    def _collect(self, change: C) -> C:
        if not self.refusal:
            self.changes.append(change)
        return change

    async def _write(self, change: Change) -> None:
        if change is not saver_hooks.queued_change.get() and not self.refusal:
            self.changes.append(change)

    async def _page(self, query: Query) -> builtins.list[Saved]:
        return [] if query.ns in self.known_empty else await self._read(query)

    def _now(self) -> datetime:
        return self._clock()

    def _kind_of(self, task_id: str) -> StepKind | None:
        return None if task_id in self.in_activities else self._kind

    def _graph_of(self, node: str, task: Any) -> str | None:
        return self.registered_name

    def _only_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError("A reducer cannot call a graph. Call it in a node.")

    get_tuple = list = put = put_writes = delete_thread = get_delta_channel_history = _only_async
