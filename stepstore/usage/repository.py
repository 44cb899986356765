"""SQL on model calls and their prices."""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import asdict, fields
from uuid import UUID

from sqlalchemy import delete, insert

from stepstore.database import Connection, Executor, Row, UnitOfWork
from stepstore.database.tables import model_call, price_currency
from stepstore.database.unit_of_work import IF_ALLOWED
from stepstore.sessions.records import RunContext
from stepstore.usage.records import COUNTS, REBUILT, ListPrice, ModelCallRow, UnpricedCall, Usage

_CALL_NAMES = [field.name for field in fields(ModelCallRow)]
_CALL_COLUMNS = ", ".join(_CALL_NAMES)
_TOTALED = ("list_cost", "tool_uses", "tool_list_cost", *COUNTS)
_LATER_KNOWN = ("agent", "node", "model", "provider", "service_tier", "other_counts", *_TOTALED)


def add_model_calls(work: UnitOfWork, rows: Iterable[ModelCallRow]) -> None:
    """A watched call is always added, and updated as more is known. Any other counts only once."""
    distinct = {(row.mark, row.nonce): row for row in rows}.values()
    calls = [{name: getattr(row, name) for name in _CALL_NAMES} for row in distinct]
    # The lock waits for a prune or an erase. If that removed the session, the foreign key fails and
    # the write starts again.
    work.add(
        "model_calls",
        f"""
        INSERT INTO $_model_call AS old ({_CALL_COLUMNS}) SELECT {_CALL_COLUMNS}
        FROM jsonb_populate_recordset(CAST(NULL AS $_model_call), CAST(:calls AS jsonb)) given
        LEFT JOIN LATERAL (SELECT FROM $_scope WHERE id = given.session FOR KEY SHARE) locked ON true
        WHERE (nonce > 0 OR NOT EXISTS (SELECT FROM $_model_call WHERE mark = given.mark))
            AND (nonce > {REBUILT} OR NOT EXISTS (
                SELECT FROM $_model_call WHERE (session, run, key, attempt)
                    = (given.session, given.run, given.key, given.attempt)))
        ON CONFLICT (mark, nonce) DO UPDATE SET failed = coalesce(excluded.failed, old.failed),
            {", ".join(f"{name} = excluded.{name}" for name in _LATER_KNOWN)}
        WHERE old.nonce > 0 AND coalesce(excluded.output_tokens, 0) >= coalesce(old.output_tokens, 0)
        """,
        calls=json.dumps(calls, default=str),
    )


async def delete_rebuilt_calls(db: Executor, context: RunContext, key: str, number: int) -> None:
    call = model_call.c
    of_attempt = call.session == context.session.id, call.run == context.run, call.key == key
    await db.fetch(
        delete(model_call).where(*of_attempt, call.attempt == number, call.nonce <= REBUILT)
    )


async def total_model_calls(db: Executor, session_id: int, namespace: str) -> None:
    """Replace a session's calls by totals, and merge those with the totals of the same days."""
    await db.fetch(
        f"""
        WITH own AS (
            DELETE FROM $_model_call c USING $_priced_call priced
            WHERE c.session = :session AND (priced.mark, priced.nonce) = (c.mark, c.nonce)
            RETURNING c.*, priced.lost
        ), earlier AS (
            DELETE FROM $_model_call WHERE (mark, nonce) IN (
                SELECT mark, nonce FROM $_model_call
                WHERE session IS NULL AND namespace = :namespace
                    AND called_at = ANY (ARRAY(
                        SELECT DISTINCT date_trunc('day', called_at, 'UTC') FROM own))
                FOR UPDATE SKIP LOCKED)
            RETURNING *, coalesce(failed, false) AS lost
        )
        INSERT INTO $_model_call (mark, nonce, namespace, called_at, model, provider, service_tier,
            failed, calls, {", ".join(_TOTALED)})
        SELECT hashtextextended(CAST(gen_random_uuid() AS text), 0), 1, :namespace,
            date_trunc('day', called_at, 'UTC') AS day, model, provider, service_tier, lost,
            sum(coalesce(calls, 1)), {", ".join(f"sum({name})" for name in _TOTALED)}
        FROM (SELECT * FROM own UNION ALL SELECT * FROM earlier) removed
        GROUP BY day, model, provider, service_tier, lost, list_cost IS NULL, input_tokens IS NULL,
            tool_uses IS NULL, tool_list_cost IS NULL
        """,
        session=session_id,
        namespace=namespace,
    )


async def set_list_costs(db: Executor, prices: Sequence[tuple[UnpricedCall, ListPrice]]) -> None:
    given = [{"mark": call.mark, "nonce": call.nonce, **asdict(price)} for call, price in prices]
    await db.fetch(
        """
        UPDATE $_model_call c
        SET provider = given.provider, list_cost = given.cost, tool_list_cost = given.tool_cost
        FROM jsonb_to_recordset(CAST(:given AS jsonb))
            given (mark bigint, nonce int, provider text, cost numeric, tool_cost numeric)
        WHERE (c.mark, c.nonce) = (given.mark, given.nonce) AND c.list_cost IS NULL
        """,
        given=json.dumps(given, default=str),
    )


async def set_currency(connection: Connection, code: str) -> None:
    await connection.fetch(delete(price_currency))
    await connection.fetch(insert(price_currency).values(code=code))


async def unpriced_calls(db: Executor) -> AsyncIterator[list[UnpricedCall]]:
    """A total of removed sessions is left out, since a price depends on each prompt's length."""
    after = -(2**63), -(2**31)
    while rows := await db.fetch(
        """
        SELECT *, CAST(other_counts AS text) AS others FROM $_model_call
        WHERE (mark, nonce) > (:mark, :nonce) AND list_cost IS NULL
            AND calls IS NULL AND model IS NOT NULL AND input_tokens IS NOT NULL
        ORDER BY mark, nonce LIMIT 5000
        """,
        mark=after[0],
        nonce=after[1],
    ):
        after = rows[-1]["mark"], rows[-1]["nonce"]
        yield [UnpricedCall(r["mark"], r["nonce"], r["called_at"], _usage(r)) for r in rows]


def _usage(row: Row) -> Usage:
    counts = {name: row[name] or 0 for name in COUNTS} | json.loads(row["others"] or "{}")
    return Usage(row["model"], row["provider"], row["service_tier"], counts)


def assign_to_graph_run(work: UnitOfWork, session: int, runs: list[UUID], graph_run: UUID) -> None:
    work.add(
        "assigned_calls",
        "UPDATE $_model_call SET graph_run = :id "
        f"WHERE session = :session AND run = ANY (CAST(:runs AS uuid[])) AND {IF_ALLOWED}",
        session=session,
        runs=runs,
        id=graph_run,
    )
