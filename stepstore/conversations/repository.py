"""SQL on messages and tool calls."""

import json
from collections.abc import Collection, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from stepstore.conversations.rows import MessageRow, RecordedMessage, StepRow, ToolRow
from stepstore.database import Executor, UnitOfWork
from stepstore.database.unit_of_work import IF_ALLOWED

_MESSAGE = [field.name for field in fields(MessageRow) if field.name not in ("tools", "earlier")]
_TOOL = [field.name for field in fields(ToolRow)]
_MESSAGES = "jsonb_populate_recordset(CAST(NULL AS $_message), CAST(:messages AS jsonb))"
_TOOLS = "jsonb_populate_recordset(CAST(NULL AS $_tool_call), CAST(:tools AS jsonb))"
_MESSAGE_COLUMNS, _TOOL_COLUMNS = ", ".join(_MESSAGE), ", ".join(_TOOL)
_REPLACED = (
    *("agent", "parent_call", "state_key", "copy_path", "text", "text_complete"),
    *("message_id", "name", "tool_call_id"),
)
_OF_STEP = "(run, key, attempt) = (:run, :key, :attempt)"


def _as_json(rows: Sequence[dict[str, Any]]) -> str:
    def plain(value: Any) -> str:
        return f"{value.total_seconds():f} seconds" if isinstance(value, timedelta) else str(value)

    return json.dumps(rows, default=plain)


def _messages(steps: Sequence[StepRow]) -> list[dict[str, Any]]:
    return [
        {"run": step.run, "key": step.key} | {name: getattr(row, name) for name in _MESSAGE}
        for step in steps
        for row in step.messages
    ]


def _tools(steps: Sequence[StepRow]) -> list[dict[str, Any]]:
    return [
        {"run": step.run, "key": step.key, "number": row.number}
        | {name: getattr(tool, name) for name in _TOOL}
        for step in steps
        for row in step.messages
        for tool in row.tools
    ]


def add_messages(work: UnitOfWork, steps: Sequence[StepRow], written: str) -> None:
    """`written` names the part that returns each step's run, key, attempt and status."""
    if messages := _messages(steps):
        work.add(
            f"{written}_messages",
            f"""
            INSERT INTO $_message (run, key, attempt, {_MESSAGE_COLUMNS})
            SELECT run, key, step.attempt, {_MESSAGE_COLUMNS}
            FROM {_MESSAGES} given JOIN {written} step USING (run, key)
            WHERE step.status = 'completed'
            ON CONFLICT DO NOTHING RETURNING run, key, attempt, number
            """,
            messages=_as_json(messages),
        )
    if tools := _tools(steps):
        work.add(
            f"{written}_tool_calls",
            f"""
            INSERT INTO $_tool_call (run, key, attempt, number, {_TOOL_COLUMNS})
            SELECT run, key, message.attempt, number, {_TOOL_COLUMNS}
            FROM {_TOOLS} given JOIN {written}_messages message USING (run, key, number)
            ON CONFLICT DO NOTHING
            """,
            tools=_as_json(tools),
        )


def replace_copies(work: UnitOfWork, step: StepRow) -> None:
    """Give a stored step's rows the content of `step.messages`, which has all of them."""
    where = {"run": step.run, "key": step.key, "attempt": step.attempt}
    assigned = ", ".join(f"{name} = given.{name}" for name in _REPLACED)
    work.add(
        "message_copies",
        f"""
        UPDATE $_message m SET {assigned} FROM {_MESSAGES} given
        WHERE (m.run, m.key, m.attempt, m.number) = (:run, :key, :attempt, given.number)
            AND {IF_ALLOWED}
        RETURNING m.number
        """,
        messages=_as_json(_messages([step])),
        **where,
    )
    work.add(
        "tool_copies",
        f"""
        INSERT INTO $_tool_call (run, key, attempt, number, {_TOOL_COLUMNS})
        SELECT run, key, :attempt, number, {_TOOL_COLUMNS}
        FROM {_TOOLS} given JOIN message_copies USING (number)
        ON CONFLICT (run, key, attempt, number, place) DO UPDATE SET
            tool_call_id = excluded.tool_call_id, name = excluded.name, arguments = excluded.arguments
        """,
        tools=_as_json(_tools([step])),
        attempt=step.attempt,
    )


async def stored_messages(db: Executor, run: UUID, key: str, attempt: int) -> list[MessageRow]:
    where = {"run": run, "key": key, "attempt": attempt}
    query = f"SELECT {_MESSAGE_COLUMNS} FROM $_message WHERE {_OF_STEP} ORDER BY number"
    rows = {row["number"]: MessageRow(*row) for row in await db.fetch(query, **where)}
    query = f"SELECT number, {_TOOL_COLUMNS} FROM $_tool_call WHERE {_OF_STEP} ORDER BY place"
    for number, *tool in await db.fetch(query, **where) if rows else ():
        if number in rows:
            rows[number].tools.append(ToolRow(*tool))
    return list(rows.values())


async def recorded_messages(
    db: Executor, session: int, until: datetime | None, fingerprints: Collection[int]
) -> tuple[list[RecordedMessage], datetime | None]:
    """Those with these fingerprints, oldest first, and the time of the session's newest message."""
    found = await db.fetch(
        """
        WITH earlier AS MATERIALIZED (
            SELECT fingerprint, id, identity, parent_call, ended_at, checkpoint_id,
                checkpoint_ns IS NOT NULL AS in_subgraph, number
            FROM $_final_message WHERE session = :session AND kind IN ('said', 'seen', 'repeat')
                AND ended_at <= coalesce(CAST(:until AS timestamptz), 'infinity')
        )
        SELECT alike.*, newest FROM (SELECT max(ended_at) AS newest FROM earlier) latest LEFT JOIN (
            SELECT * FROM earlier WHERE fingerprint IN (SELECT unnest(CAST(:prints AS bigint[])))
        ) alike ON true ORDER BY ended_at, number
        """,
        session=session,
        until=until,
        prints=list(fingerprints),
    )
    alike = [row for row in found if row["fingerprint"] is not None]
    return [RecordedMessage(*row[:7]) for row in alike], found[0]["newest"]


async def callers(db: Executor, session: int, calls: Collection[int]) -> dict[int, int]:
    """The identity of the message that last made each of these calls."""
    rows = await db.fetch(
        """
        SELECT t.call, m.identity FROM $_final_message m
        JOIN $_tool_call t USING (run, key, attempt, number)
        WHERE m.session = :session AND t.kind = 'call' AND t.call = ANY (:calls) ORDER BY m.ended_at
        """,
        session=session,
        calls=list(calls),
    )
    return {row["call"]: row["identity"] for row in rows}


async def delete_messages(db: Executor, session: int, graph_run: UUID | None = None) -> None:
    """Those of a session, or only of one call of its graph."""
    await db.fetch(
        """
        DELETE FROM $_message m USING $_attempt a
        WHERE (m.run, m.key, m.attempt) = (a.run, a.key, a.attempt) AND a.session = :session
            AND (CAST(:graph_run AS uuid) IS NULL OR a.graph_run = :graph_run)
        """,
        session=session,
        graph_run=graph_run,
    )
