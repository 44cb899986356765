"""Keeps a run in one trace, in whichever process a node or a reloaded loop runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from uuid import UUID

from langchain_core.tracers import LangChainTracer
from langsmith.run_helpers import tracing_context

from stepstore.upstream import langfuse, pregel

Parent = tuple[UUID, str | None, tuple[str, str] | None]
"""The traced run of a graph, with its place in LangSmith's trace and its span in Langfuse's."""


def parent_of(manager: Any) -> Parent | None:
    """That of a loop's run manager. None if no callback listens."""
    own = pregel.StreamMessagesHandler | pregel.StreamToolCallHandler
    handlers = [each for each in manager.inheritable_handlers if not isinstance(each, own)]
    places = (h.order_map.get(manager.run_id) for h in handlers if isinstance(h, LangChainTracer))
    place = next(filter(None, places), None)
    span = next(filter(None, (langfuse.span_of(h, manager.run_id) for h in handlers)), None)
    return (manager.run_id, place and place[1], span) if handlers else None


@contextmanager
def under(parent: Parent | None) -> Iterator[None]:
    """A tracer knows only the runs of its own process, unless it is told."""
    _, place, span = parent or (None, None, None)
    with ExitStack() as stack:
        if place:
            stack.enter_context(tracing_context(parent=place))
        if span:
            stack.enter_context(_in_span(*span))
        yield


def _in_span(trace_id: str, span_id: str) -> AbstractContextManager[Any]:
    from opentelemetry import trace  # Langfuse depends on it.

    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    context = trace.SpanContext(int(trace_id, 16), int(span_id, 16), True, flags)
    return trace.use_span(trace.NonRecordingSpan(context))
