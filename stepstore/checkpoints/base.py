"""What all our savers do alike: turn LangGraph's objects into records, and back."""

import asyncio
import copy
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from stepstore._util.text import escape_id
from stepstore.checkpoints import inputs, statuses
from stepstore.checkpoints.commit_queue import Pending
from stepstore.checkpoints.id_order import IdOrder
from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import (
    Address,
    Change,
    Put,
    Query,
    RootGraph,
    Saved,
    StepNote,
    Writes,
)
from stepstore.conversations import tool_runs
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import Author
from stepstore.conversations.tool_runs import ToolRuns
from stepstore.errors import NotFoundError
from stepstore.history_sink.content import describe_error
from stepstore.history_sink.nodes import Node, as_uuid, entrypoint_of, is_task, path_text
from stepstore.history_sink.rows import distinct_key
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import StepKind
from stepstore.upstream.channels import ERROR, INTERRUPT, NULL_TASK_ID, SENDS, START, is_trigger
from stepstore.upstream.langgraph import types_of
from stepstore.upstream.observer import QUEUED_KEY, GraphObserver, LoopView
from stepstore.values import sends
from stepstore.values.plain import Typed, typed_value
from stepstore.values.serializer import AllowedTypes, StrictSerializer

T = TypeVar("T")

_UNNAMED = "LangGraph"
"""The name of a graph that was compiled without one."""
# Workflows replay the order that follows from this number, so changing it takes a new load format.
_MOST_QUEUED_PUTS = 8

# A synchronous graph reaches its saver from threads of its own.
_cache_lock = threading.Lock()
# The tools and system prompts of finished tasks, by thread and checkpoint namespace and then by
# task, until a write takes them. Under `store.graphs`, one saver watches a task and another writes it.
_observed: LRUCache[tuple[str, str], dict[str, tuple[ToolRuns, list[str]]]] = LRUCache(10_000)


@dataclass(slots=True)
class _ThreadState:
    ids: IdOrder = field(default_factory=IdOrder)
    was_empty: bool = False
    """Whether the last load found nothing."""


def config_of(address: Address) -> RunnableConfig:
    return {
        "configurable": {
            "thread_id": address.thread,
            "checkpoint_ns": address.ns,
            "checkpoint_id": address.id,
        }
    }


def ancestors_needed(metadata: Mapping[str, Any]) -> int:
    counters = metadata.get("counters_since_delta_snapshot") or {}
    return max((supersteps + 1 for _, supersteps in counters.values()), default=0)


class RecordSaver(GraphObserver[Invocation], BaseCheckpointSaver[str]):
    """A subclass supplies the methods that raise NotImplementedError here."""

    threadless: tuple[str, str] | None = None
    """For a call without a thread_id: the session and the namespace that its checkpoints go to."""
    registered_name: str | None = None
    """Under `store.graphs`, the graph that every step belongs to."""
    label_keys_only: LabelKeys | None = None
    """If set, metadata takes only these from `configurable`, whose other keys may be secrets."""

    def __init__(self, allowed_types: AllowedTypes) -> None:
        super().__init__(serde=StrictSerializer(allowed_types))
        self._served: Any = None
        """The graph whose method is calling it. None when a user calls it directly."""
        self._graph_name: str | None = None
        self._root_graph_name: str | None = None
        self._updated: Sequence[tuple[Any, NodeInput]] = ()
        """The tasks of an update_state with the state before them, until its put takes them."""
        self._threads: LRUCache[str, _ThreadState] = LRUCache(10_000)
        self._step_began: LRUCache[tuple[str, str], datetime] = LRUCache(10_000)
        self._unwritten: WeakValueDictionary[Address, Put] = WeakValueDictionary()

    def thread_of(self, config: RunnableConfig) -> tuple[str, str]:
        """The thread and the checkpoint namespace."""
        configurable = config["configurable"]
        ns = configurable.get("checkpoint_ns") or ""
        if not self.threadless:
            return str(configurable["thread_id"]), ns
        thread, prefix = self.threadless
        return thread, ns if ns.startswith(prefix) else f"{prefix}|{ns}".rstrip("|")

    def _thread(self, thread: str) -> _ThreadState:
        with _cache_lock:
            return self._threads.setdefault(thread, _ThreadState())

    def _begin_step(self, thread: str, ns: str) -> None:
        with _cache_lock:
            self._step_began[thread, ns] = self._now()

    def _author_of(self, checkpoint_ns: str, metadata: Mapping[str, Any]) -> Author:
        own_ns = self.threadless[1] if self.threadless else ""
        return tool_runs.author_of(checkpoint_ns.removeprefix(own_ns), metadata, self._graph_name)

    def _loaded_at(self, thread: str) -> datetime:
        """When the state was read that a root graph is now starting from."""
        return self._now()

    @contextmanager
    def _watching(self, task: Any, system_prompts: list[str]) -> Iterator[None]:
        """Keep the tools that a task runs, and the prompts that it adds to the list, for its step."""
        runs: ToolRuns = {}
        try:
            with tool_runs.watching(runs):
                yield
        finally:
            if runs or system_prompts:
                thread, ns = self.thread_of(task.config)
                with _cache_lock:
                    by_task = _observed.setdefault((thread, ns.rpartition("|")[0]), {})
                    by_task[task.id] = runs, system_prompts

    def _take_observed(
        self, address: Address, task_id: str | None = None
    ) -> tuple[ToolRuns, list[str]]:
        """The tools and system prompts of one task, or else of all."""
        with _cache_lock:
            by_task = _observed.get((address.thread, address.ns), {})
            ids = [task_id] if task_id else list(by_task)
            taken = [by_task.pop(each) for each in ids if each in by_task]
        runs = {id: run for runs, _ in taken for id, run in runs.items()}
        return runs, [text for _, prompts in taken for text in prompts]

    async def _get(self, query: Query) -> list[Saved]:
        """The checkpoint that a query names, and if asked its ancestors."""
        return await self._page(query)

    async def _page(self, query: Query) -> list[Saved]:
        raise NotImplementedError

    def _accept(self, pending: Pending) -> None:
        """LangGraph has queued a change. It calls `_write` once those before it are written."""
        raise NotImplementedError

    async def _write(self, pending: Pending) -> None:
        raise NotImplementedError

    def _now(self) -> datetime:
        raise NotImplementedError

    def _kind_of(self, task_id: str) -> StepKind | None:
        """A task's kind in `steps`, or None if its activity has recorded it."""
        raise NotImplementedError

    def _graph_of(self, node: str, task: Any) -> str | None:
        raise NotImplementedError

    def _graph_of_task(self, task: Any) -> str | None:
        return self.registered_name or entrypoint_of(task.path) or self._graph_of(task.name, task)

    # GraphObserver's methods

    def for_graph(self, graph: Any) -> Self:
        clone = self.with_allowlist(types_of(graph))
        clone._served, clone._graph_name = graph, None if graph.name == _UNNAMED else graph.name
        if self._served is None:  # A subgraph's saver is a copy of its parent's.
            clone._root_graph_name = clone._graph_name
        return clone

    def on_update(self, tasks: Sequence[Any], state: dict[str, Any], appended: list[str]) -> None:
        self._updated = [(task, NodeInput(state, appended)) for task in tasks]

    def on_loaded(self, loop: LoopView) -> Invocation:
        thread = self.thread_of(loop.config)[0]
        if not loop.ns:
            loop.loaded_at = self._loaded_at(thread)
        return Invocation(loop, thread, self._author_of(loop.ns, loop.config["metadata"]))

    def on_superstep(self, invocation: Invocation) -> int | None:
        invocation.note_state()
        return _MOST_QUEUED_PUTS

    def ordered_id(self, config: RunnableConfig, new_id: str) -> str:
        return self._thread(self.thread_of(config)[0]).ids.in_order(new_id)

    def on_queued_put(self, invocation: Invocation | None, *arguments: Any) -> Pending | None:
        return self._queued(invocation, partial(self._put_of, invocation, *arguments))

    def on_queued_writes(self, invocation: Invocation | None, *arguments: Any) -> Pending | None:
        return self._queued(invocation, partial(self._writes_of, invocation, *arguments))

    def _queued(
        self, invocation: Invocation | None, serialize: Callable[[], Change]
    ) -> Pending | None:
        try:
            pending = Pending(serialize(), invocation, was_queued=True)
        except Exception:
            if invocation:
                invocation.lost_a_write = True
            raise
        self._accept(pending)
        return pending

    # BaseCheckpointSaver's methods

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        assert isinstance(self.serde, StrictSerializer)
        clone.serde = self.serde.with_msgpack_allowlist(extra_allowlist)
        return clone

    def get_next_version(self, current: str | None, channel: None) -> str:
        return next_version(current, secrets.token_hex(4))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, ns = self.thread_of(config)
        checkpoint_id = get_checkpoint_id(config)
        found = await self._get(Query(thread, ns, checkpoint_id, limit=1))
        self._begin_step(thread, ns)
        if not ns:
            self._thread(thread).was_empty = not found
        # Given None, a graph would quietly start the thread again from nothing.
        if checkpoint_id and not found and not ns and self._served is not None:
            raise NotFoundError(
                f"Thread {escape_id(thread)} has no checkpoint {escape_id(checkpoint_id)}. Take an "
                "id from aget_state_history, or leave checkpoint_id out to use the latest."
            )
        return self._revive(found[0]) if found else None

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        def matches(typed: Typed) -> bool:
            metadata = typed_value(typed)
            return all(metadata.get(key) == value for key, value in (filter or {}).items())

        configurable = (config or {}).get("configurable", {})
        query = Query(
            thread=str(configurable["thread_id"]) if "thread_id" in configurable else None,
            ns=configurable.get("checkpoint_ns"),
            id=configurable.get("checkpoint_id"),
            before=get_checkpoint_id(before) if before else None,
            limit=limit,
            matches=matches if filter else None,
        )
        while query.limit != 0 and (page := await self._page(query)):
            for saved in page:
                yield self._revive(saved)
            left = query.limit and query.limit - len(page)
            query = replace(query, limit=left, after=page[-1].address)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """As the base class does it, but with the ancestors read together."""
        thread, ns = self.thread_of(config)
        known: dict[str | None, Saved] = {}

        async def get(checkpoint_id: str | None) -> Saved | None:
            if checkpoint_id not in known:
                line = await self._get(
                    Query(thread, ns, checkpoint_id, limit=1, with_ancestors=True)
                )
                known.update({saved.address.id: saved for saved in line})
                return line[0] if line else None
            return known[checkpoint_id]

        history: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        remaining = set(channels)
        saved = await get(get_checkpoint_id(config)) if channels else None
        while remaining and saved and saved.parent_id and (saved := await get(saved.parent_id)):
            for task_id, name, value in reversed(_merged(saved.writes)):
                if name in remaining:
                    history[name]["writes"].append((task_id, name, self.serde.loads_typed(value)))
            for name in remaining.intersection(saved.values):
                history[name]["seed"] = self.serde.loads_typed(saved.values[name])
                remaining.remove(name)
        for entry in history.values():
            entry["writes"].reverse()
        return history

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        pending = _queued_in(config) or Pending(
            self._direct_put(config, checkpoint, metadata, new_versions)
        )
        address = pending.change.address
        try:
            await self._write(pending)
        finally:
            self._unwritten.pop(address, None)
        return config_of(address)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        direct = partial(self._writes_of, None, None, False, config, writes, task_id, task_path)
        await self._write(_queued_in(config) or Pending(direct()))

    # From LangGraph's objects to records, and back

    def _direct_put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Put:
        """A put that no loop has queued: that of an update_state, or a user's own."""
        if self._served is None:
            return self._put_of(None, config, checkpoint, metadata, new_versions)
        checkpoint["id"] = self.ordered_id(config, checkpoint["id"])
        put = self._put_of(None, config, checkpoint, metadata, new_versions)
        if metadata.get("source") == "update":
            put.steps = self._update_steps(put, metadata.get("step"))
        if metadata.get("source") != "fork" and not config["configurable"].get("checkpoint_ns"):
            put.status = statuses.at_update(self._served, checkpoint)
        return put

    def _put_of(
        self,
        invocation: Invocation | None,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Put:
        address = Address(*self.thread_of(config), checkpoint["id"])
        values = checkpoint["channel_values"]
        metadata = get_checkpoint_metadata(self._for_metadata(config), metadata)
        dump = self.serde.dumps_typed

        def serialized(name: str) -> Typed | None:
            if name == SENDS and isinstance(values.get(name), list):
                return sends.dump_list(values[name], dump)
            return self._dump_channel(address, name, values[name]) if name in values else None

        # A trigger whose node a deploy has removed keeps its version, but must lose its value.
        triggers = filter(is_trigger, checkpoint["channel_versions"])
        changed = [*new_versions, *(name for name in triggers if name not in values)]
        put = Put(
            address,
            parent_id=get_checkpoint_id(config) or None,
            head=dump({key: value for key, value in checkpoint.items() if key != "channel_values"}),
            metadata=dump(metadata),
            versions={**checkpoint["channel_versions"], **new_versions},
            changed={name: serialized(name) for name in changed},
            unchanged=serialized,
            written_at=self._now(),
            ancestors_needed=ancestors_needed(metadata),
            metadata_run=str(metadata["run_id"]) if metadata.get("run_id") else None,
        )
        put.root, at = _root_of(config, invocation), put.written_at
        if invocation:
            put.status = statuses.at_checkpoint(invocation, checkpoint, metadata.get("source"))
            put.inputs = inputs.command_notes(address, at, invocation, dump)
        if invocation and invocation.loop.saves_only_at_exit:
            runs, _ = self._take_observed(address)
            notes = inputs.exit_notes(address, at, invocation, dump)
            put.inputs += [replace(note, tool_runs=runs) for note in notes]
        if metadata.get("source") == "input":
            put.inputs += inputs.input_notes(address, at, put.changed.get(START), invocation)
        put.config = _with_labels(config)
        self._unwritten[address] = put
        self._begin_step(address.thread, address.ns)
        return put

    def _for_metadata(self, config: RunnableConfig) -> RunnableConfig:
        if self.label_keys_only is None:
            return config
        configurable = config["configurable"]
        labels = self.label_keys_only.of_config({"configurable": configurable})
        return {
            **config,
            "configurable": {key: configurable[key] for key in labels if key in configurable},
        }

    def _writes_of(
        self,
        invocation: Invocation | None,
        task: Any,
        is_from_cache: bool,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Writes:
        address = Address(*self.thread_of(config), config["configurable"]["checkpoint_id"])
        dump = self.serde.dumps_typed
        serialized = sends.dump_writes(writes, lambda _, value: dump(value))
        change = Writes(
            address, (task_id, task_path, serialized), root=_root_of(config, invocation)
        )
        by_name = dict(writes)
        if task and task.name != START:
            kind: StepKind | None = "cached" if is_from_cache else self._kind_of(task_id)
            change.step = kind and self._task_step(change, invocation, task, kind, by_name)
        if invocation:
            at = change.step.started_at if change.step else self._now()
            change.inputs = inputs.command_notes(address, at, invocation, dump)
            change.status = statuses.at_writes(invocation, task and task.name, INTERRUPT in by_name)
        if change.inputs:  # A resume may end at another interrupt, and make no checkpoint.
            change.config = _with_labels(config)
        # A Command on an empty thread goes to an id that is never stored, and continues nothing.
        if not (task_id == NULL_TASK_ID and self._thread(address.thread).was_empty):
            change.continues = partial(self._last_stored, address)
        return change

    def _last_stored(self, address: Address) -> str | None:
        while (put := self._unwritten.get(address)) and put.parent_id != address.id:
            if put.parent_id is None:
                return None
            address = replace(address, id=put.parent_id)
        return address.id

    def _task_step(
        self,
        change: Writes,
        invocation: Invocation | None,
        task: Any,
        kind: StepKind,
        writes: Mapping[str, Any],
    ) -> StepNote:
        address, now = change.address, self._now()
        # A task starts when its checkpoint is made or, on a resume, loaded.
        with _cache_lock:
            started_at = min(now, self._step_began.get((address.thread, address.ns), now))
        author = inputs.author_of(address, invocation)
        node = Node(
            graph=self._graph_of_task(task),
            name=task.name,
            step=task.config["metadata"].get("langgraph_step"),
            path=path_text(task.path),
            checkpoint_ns=address.ns or None,
            checkpoint_id=as_uuid(address.id),
            agent=author.agent,
            tool_call_id=author.tool_call_id,
            is_task=is_task(task.path),
        )
        note = StepNote(task.id, kind, node, "completed", started_at, now, change.task[2])
        note.tool_runs, note.system_prompts = self._take_observed(address, task.id)
        if invocation:
            note.node_input = invocation.node_input
        if isinstance(error := writes.get(ERROR), BaseException):
            note.status = "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"
            note.error = describe_error(error)
        elif INTERRUPT in writes:
            # As with activities, asking and going on with the answer are two steps.
            note.status, note.key = "interrupted", distinct_key(task.id, now.timestamp())
        return note

    def _update_steps(self, put: Put, step: int | None) -> list[StepNote]:
        tasks, self._updated = self._updated, ()
        return [
            StepNote(
                key=f"{put.address.id}.{index}",
                kind="update",
                node=Node(
                    graph=self._graph_of(task.name, None),
                    name=task.name,
                    step=step,
                    checkpoint_ns=put.address.ns or None,
                    checkpoint_id=as_uuid(put.address.id),
                    agent=inputs.author_of(put.address, None).agent,
                ),
                status="completed",
                started_at=put.written_at,
                ended_at=put.written_at,
                writes=[(name, self.serde.dumps_typed(value)) for name, value in task.writes],
                node_input=before,
            )
            for index, (task, before) in enumerate(tasks)
        ]

    def _revive(self, saved: Saved) -> CheckpointTuple:
        load = self.serde.loads_typed
        self._thread(saved.address.thread).ids.follow(saved.newest_id)
        checkpoint = load(saved.head)
        checkpoint["channel_values"] = {
            name: self._load_channel(saved.address, name, value)
            for name, value in saved.values.items()
        }
        parent = saved.parent_id and config_of(replace(saved.address, id=saved.parent_id))
        return CheckpointTuple(
            config_of(saved.address),
            checkpoint,
            load(saved.metadata),
            parent or None,
            _merged(
                [(task, path, sends.load_writes(each, load)) for task, path, each in saved.writes]
            ),
        )

    def _load_channel(self, address: Address, name: str, value: Typed) -> Any:
        load = self.serde.loads_typed
        return sends.load_list(value[1], load) if value[0] == sends.LIST else load(value)

    def _dump_channel(self, address: Address, name: str, value: Any) -> Typed:
        return self.serde.dumps_typed(value)


def _queued_in(config: Mapping[str, Any]) -> Pending | None:
    queued: Pending | Exception | None = config.get(QUEUED_KEY)
    if isinstance(queued, Exception):
        raise queued
    return queued


def _with_labels(config: RunnableConfig) -> dict[str, Any]:
    """The parts of a config that may have labels."""
    return {"configurable": config["configurable"], "metadata": config.get("metadata")}


def _root_of(config: RunnableConfig, invocation: Invocation | None) -> RootGraph:
    checkpoints = config["configurable"].get("checkpoint_map") or {}
    return RootGraph(checkpoints.get(""), invocation.loaded_at if invocation else None)


def _merged(
    calls: Sequence[tuple[str, str, Sequence[tuple[str, T]]]],
) -> list[tuple[str, str, T]]:
    """LangGraph's rule: a task's first ordinary writes stand, and its last error or interrupt."""
    slots: dict[tuple[str, int], tuple[str, str, T]] = {}
    for task_id, task_path, writes in calls:
        for position, (name, value) in enumerate(writes):
            slot = task_id, WRITES_IDX_MAP.get(name, position)
            if slot[1] < 0 or slot not in slots:
                slots[slot] = task_path, name, value
    order = sorted(slots, key=lambda slot: (slots[slot][0], *slot))
    return [(slot[0], *slots[slot][1:]) for slot in order]


def next_version(current: str | int | float | None, suffix: str) -> str:
    """In the form of LangGraph's own savers, so that imported threads go on in order."""
    return f"{int(str(current or 0).partition('.')[0]) + 1:032}.{suffix}"
