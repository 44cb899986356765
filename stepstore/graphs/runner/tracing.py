"""Keeps a run in one trace, in whichever process a node or a reloaded loop runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from uuid import UUID

from langchain_core.tracers import LangChainTracer
from langsmith.run_helpers import tracing_context

from stepstore.upstream import pregel

Parent = tuple[UUID, str | None]
"""The traced run of a graph, with its place in LangSmith's trace if it has one."""


def parent_of(manager: Any) -> Parent | None:
    """That of a loop's run manager. None if no callback listens."""
    own = pregel.StreamMessagesHandler | pregel.StreamToolCallHandler
    handlers = [each for each in manager.inheritable_handlers if not isinstance(each, own)]
    places = (h.order_map.get(manager.run_id) for h in handlers if isinstance(h, LangChainTracer))
    place = next(filter(None, places), None)
    return (manager.run_id, place and place[1]) if handlers else None


@contextmanager
def under(parent: Parent | None) -> Iterator[None]:
    """LangSmith's tracer knows only the runs of its own process, unless it is told."""
    with tracing_context(parent=parent[1]) if parent and parent[1] else nullcontext():
        yield
