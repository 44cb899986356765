"""The checkpointer of a run's own loops."""

import builtins
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn, Self

from stepstore.checkpoints.base import RecordSaver
from stepstore.checkpoints.commit_queue import Pending
from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import Address, Change, Put, Query, Saved, Writes
from stepstore.errors import ConfigurationError, UnsendableError
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.graphs.runner.lists import RevivedList, RevivedLists
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import StepKind
from stepstore.values.plain import Typed


class LoopSaver(RecordSaver):
    """Only collects changes. The run commits them in one statement, once all its loops are idle."""

    def __init__(
        self,
        graph: RegisteredGraph,
        label_keys: LabelKeys,
        read: Callable[[Query], Awaitable[list[Saved]]],
        now: Callable[[], datetime],
        kind: StepKind,
        lists: RevivedLists | None = None,
    ) -> None:
        super().__init__(())
        self.serde = graph.values.serde
        self.registered_name, self.label_keys_only = graph.name, label_keys
        self.changes: list[Change] = []
        self.refusal: UnsendableError | None = None
        """Why a change could not be serialized. None is collected after that one."""
        self.in_activities: set[str] = set()
        """The unfinished tasks whose steps their activities record."""
        self.known_empty: set[str] = set()
        """The checkpoint namespaces that there is no need to load."""
        self.stored: defaultdict[str, dict[str, Typed | None]] = defaultdict(dict)
        """By the namespace of each running subgraph: the values of its last checkpoint."""
        self._values = graph.values
        self._lists = lists
        self._borrowed: dict[tuple[str | None, str], RevivedList] = {}
        self._read = read
        self._clock = now
        self._kind = kind

    def take(self) -> list[Change]:
        changes, self.changes = self.changes, []
        return changes

    def give_lists_back(self) -> None:
        """Once no node can touch them, so that the thread's next run need not revive them."""
        while self._lists and self._borrowed:
            self._lists.give_back(*self._borrowed.popitem())

    def step_of(self, config: Any, task: Any, writes: Sequence[tuple[str, Any]]) -> Writes | None:
        """The step of a task whose writes no checkpoint keeps."""
        change = self._writes_of(None, task, False, config, writes, task.id)
        change.is_only_a_step = True
        return change if change.step else None

    def note_step_start(self, config: Any, at: datetime) -> None:
        self._step_began[self.thread_of(config)] = at

    def for_graph(self, graph: Any) -> Self:
        """No copy is made: the serializer has every graph's types, and the loops share `changes`."""
        self._served = graph
        return self

    def on_superstep(self, invocation: Invocation) -> None:
        invocation.note_state()

    def _put_of(
        self, invocation: Invocation | None, config: Any, checkpoint: Any, *rest: Any
    ) -> Put:
        try:
            put = super()._put_of(invocation, config, checkpoint, *rest)
        except TypeError as error:
            self._refuse(checkpoint["channel_values"], "The graph's state", error)
        self.known_empty.discard(put.address.ns)
        if put.address.ns:
            self.stored[put.address.ns] |= put.changed
        return put

    def _writes_of(
        self,
        invocation: Invocation | None,
        task: Any,
        is_from_cache: bool,
        config: Any,
        writes: Any,
        *rest: Any,
    ) -> Writes:
        try:
            change = super()._writes_of(invocation, task, is_from_cache, config, writes, *rest)
        except TypeError as error:
            self._refuse(dict(writes), f"The update of the node {task and task.name!r}", error)
        change.repeats_result = change.task[0] in self.in_activities
        return change

    def _load_channel(self, address: Address, name: str, value: Typed) -> Any:
        key = address.thread, name
        if address.ns:
            self.stored[address.ns][name] = value
        lists = None if address.ns or key in self._borrowed else self._lists
        if lists and (borrowed := lists.borrow(key, value, self._values.load)):
            self._borrowed[key] = borrowed
            return list(borrowed.items)
        return super()._load_channel(address, name, value)

    def _dump_channel(self, address: Address, name: str, value: Any) -> Typed:
        dump, borrowed = self.serde.dumps_typed, self._borrowed.get((address.thread, name))
        return (borrowed and borrowed.dump_longer(value, dump)) or dump(value)

    def _refuse(self, value: Any, what: str, error: Exception) -> NoReturn:
        self.refusal = self.refusal or self._values.refusal(value, what, error)
        raise self.refusal from error

    def _accept(self, pending: Pending) -> None:
        if not self.refusal:
            self.changes.append(pending.change)

    async def _write(self, pending: Pending) -> None:
        if not pending.was_queued:
            self._accept(pending)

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
