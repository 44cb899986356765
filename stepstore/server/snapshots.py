"""Has LangGraph make snapshots of stored checkpoints, with as little of an app's code as can be."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from stepstore._util.text import first_line
from stepstore.checkpoints.base import RecordSaver
from stepstore.checkpoints.records import Query, Saved
from stepstore.errors import StepstoreError
from stepstore.graphs.runner.catalog import Graph, RegisteredGraph
from stepstore.server.backend import Backend
from stepstore.server.errors import InvalidError
from stepstore.server.json_values import revive
from stepstore.upstream.channels import NULL_TASK_ID
from stepstore.values.plain import Typed
from stepstore.values.serializer import StrictSerializer


class Snapshots:
    """For one request. A snapshot's values are only fit for `dumps`."""

    def __init__(self, backend: Backend, registered: RegisteredGraph) -> None:
        self._graph = _without_inputs(registered.root.graph)
        self._saver = self._graph.checkpointer = _Saver(backend, registered)

    def use(self, newest: list[Saved]) -> None:
        """Threads' newest checkpoints that have been read already."""
        self._saver.newest = {saved.address.thread: saved for saved in newest}

    async def state(self, config: Any, *, subgraphs: bool = False) -> StateSnapshot:
        self._saver.applies_results = True
        try:
            return await self._graph.aget_state(config, subgraphs=subgraphs)
        except StepstoreError:
            raise
        except Exception:
            with self._without_writes(config):
                return await self._graph.aget_state(config, subgraphs=subgraphs)

    async def history(
        self, config: Any, metadata: dict[str, Any] | None, before: Any, limit: int
    ) -> AsyncIterator[StateSnapshot]:
        self._saver.applies_results = False
        read = partial(self._graph.aget_state_history, config, filter=metadata)
        while limit:
            try:
                async for snapshot in read(before=before, limit=limit):
                    before, limit = snapshot.config, limit - 1
                    yield snapshot
                return
            except StepstoreError:
                raise
            except Exception:
                with self._without_writes(config):
                    (snapshot,) = [each async for each in read(before=before, limit=1)]
                before, limit = snapshot.config, limit - 1
                yield snapshot

    @contextmanager
    def _without_writes(self, config: Any) -> Iterator[None]:
        """A write that a reducer refuses fails its run, and stays pending on the checkpoint."""
        self._saver.has_writes = False
        try:
            yield
        except StepstoreError:
            raise
        except Exception as error:
            raise InvalidError(
                f"The graph cannot rebuild a state of thread {config['configurable']['thread_id']}. "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error
        finally:
            self._saver.has_writes = True


def _without_inputs(graph: Graph) -> Graph:
    """LangGraph would validate each next node's input, and make a cache key of it, for nothing."""
    graph = copy.copy(graph)
    graph.nodes = {name: copy.copy(node) for name, node in graph.nodes.items()}
    for node in graph.nodes.values():
        node.mapper = node.cache_policy = None
        node.subgraphs = [
            _without_inputs(each) if isinstance(each, Pregel) else each for each in node.subgraphs
        ]
    return graph


class _Serializer(StrictSerializer):
    def __init__(self, load: Callable[[Typed], Any]) -> None:
        self._load = load

    def loads_typed(self, data: Typed) -> Any:
        return self._load(data)


class _Saver(RecordSaver):
    """It only reads. Looking at a thread is no use of it, and so does not keep it from `prune`."""

    def __init__(self, backend: Backend, registered: RegisteredGraph) -> None:
        super().__init__(())
        self.serde = _Serializer(partial(revive, registered.values.serde))
        self.newest: Mapping[str, Saved] = {}
        self.has_writes = True
        self.applies_results = True
        """Whether LangGraph will apply tasks' writes. It always applies those of a Command."""
        self._backend = backend
        self._for_dumps = partial(backend.values.for_dumps, registered.values.serde)
        # Until something is written to it, such a channel only hands its value back.
        self._passive = {
            name
            for name, channel in registered.root.graph.channels.items()
            if type(channel) in (LastValue, BinaryOperatorAggregate)
        }

    def for_graph(self, graph: Any) -> Self:
        """Its serializer knows all the graph's types already."""
        self._served = graph
        return self

    def _revive(self, saved: Saved) -> CheckpointTuple:
        """A value that a reducer may get is revived anew. The rest go straight to JSON."""
        if not self.has_writes:
            errors_and_interrupts = [
                (task, path, [each for each in writes if each[0] in WRITES_IDX_MAP])
                for task, path, writes in saved.writes
            ]
            saved = replace(saved, writes=errors_and_interrupts)
        written = {
            name
            for task, _, writes in saved.writes
            if self.applies_results or task == NULL_TASK_ID
            for name, _ in writes
        }
        untouched = set() if saved.address.ns else (self._passive & saved.values.keys()) - written
        others = {name: value for name, value in saved.values.items() if name not in untouched}
        found = super()._revive(replace(saved, values=others))
        for name in untouched:
            found.checkpoint["channel_values"][name] = self._for_dumps(saved.values[name])
        return found

    async def _page(self, query: Query) -> list[Saved]:
        if not (query.ns or query.id) and (saved := self.newest.get(query.thread or "")):
            return [saved]
        backend = self._backend
        read = partial(backend.parts.thread_reader.page, backend.namespace, query)
        return await backend.database.with_retries(read)

    def _now(self) -> datetime:
        return datetime.now(UTC)
