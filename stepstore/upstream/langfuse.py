"""Finds a run's span in Langfuse's callback handler, which has no public way to ask for it."""

from typing import Any
from uuid import UUID


def span_of(handler: Any, run_id: UUID) -> tuple[str, str] | None:
    """Its OpenTelemetry trace id and span id, in hex. None for any other handler."""
    if not any(each.__module__.startswith("langfuse.") for each in type(handler).__mro__):
        return None
    observation = getattr(handler, "_runs", {}).get(run_id)
    return observation and (observation.trace_id, observation.id)
