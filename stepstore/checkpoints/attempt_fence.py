"""Lets a saver that a node uses find the attempt for which it writes."""

from contextvars import ContextVar
from dataclasses import dataclass

from stepstore.database import Database
from stepstore.graph_runs.records import AttemptFence
from stepstore.sessions.records import RunRef


@dataclass(frozen=True, slots=True)
class FencedAttempt:
    database: Database
    run: RunRef
    fence: AttemptFence


fenced_attempt: ContextVar[FencedAttempt | None] = ContextVar("stepstore_fence", default=None)
"""Set while a node runs under `store.graphs`."""
