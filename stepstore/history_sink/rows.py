"""One row of the attempt table, as every writer builds it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from stepstore.history_sink.nodes import Node
from stepstore.text import sql_safe


@dataclass(slots=True)
class AttemptRow:
    run: UUID
    key: str
    attempt: int
    session: int
    kind: str
    status: str
    started_at: datetime
    ended_at: datetime | None = None
    graph: str | None = None
    node: str | None = None
    step: int | None = None
    path: str | None = None
    checkpoint_ns: str | None = None
    checkpoint_id: UUID | None = None
    inherited_from: UUID | None = None
    input: UUID | None = None
    result: UUID | None = None
    delta: Any = None
    delta_complete: bool = True
    usage: list[dict[str, Any]] | None = None
    error: str | None = None
    codec_context: dict[str, Any] | None = None
    mirror_number: int | None = None

    def of(self, node: Node) -> Self:
        self.graph = node.graph and sql_safe(node.graph)
        self.node = sql_safe(node.name)
        self.checkpoint_ns = node.checkpoint_ns and sql_safe(node.checkpoint_ns)
        self.step, self.path, self.checkpoint_id = node.step, node.path, node.checkpoint_id
        return self


NAMES = [field.name for field in fields(AttemptRow)]
COLUMNS = ", ".join(NAMES)
GIVEN = "jsonb_populate_recordset(CAST(NULL AS stepstore._attempt), CAST(:attempts AS jsonb))"
"""The rows that `as_json` made, as a table."""
REPLACE = ", ".join(f"{name} = excluded.{name}" for name in NAMES[3:])


def as_json(rows: Iterable[AttemptRow]) -> str:
    return json.dumps([{name: getattr(row, name) for name in NAMES} for row in rows], default=str)


def activity_key(activity_id: str, scheduled_at: datetime) -> str:
    """The SDK numbers activities, but an id that the user chose can be used again in a run."""
    if activity_id.isdecimal():
        return activity_id
    return f"{sql_safe(activity_id)}\x1f{scheduled_at:%Y%m%d%H%M%S%f}"[:-3]
