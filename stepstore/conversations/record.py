"""Looks up stored messages, where a step's input cannot tell which one it edits or repeats."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from stepstore.conversations import repository
from stepstore.conversations.rows import RecordedMessage, StepRow
from stepstore.database import Database

Recorded = dict[int, list[RecordedMessage]]
"""By fingerprint: each message that has had it, oldest first."""


async def recorded(
    database: Database,
    session: int,
    fingerprints: Collection[int],
    pending: Sequence[StepRow],
    until: datetime | None = None,
) -> Recorded | None:
    """`pending` are the rows of the commit under way. None if the session has no message at all."""
    found, newest = await repository.recorded_messages(database, session, until, fingerprints)
    for step in pending:
        at, in_subgraph = step.ended_at or step.started_at, bool(step.checkpoint_ns)
        for row in (each for each in step.messages if each.kind not in ("ran", "withdrawn")):
            newest = max(newest or at, at)
            if row.fingerprint in fingerprints:
                about = row.fingerprint, row.id, row.identity, row.parent_call
                found.append(RecordedMessage(*about, at, step.checkpoint_id, in_subgraph))
    latest: dict[tuple[int, int], RecordedMessage] = {}
    for each in found:
        known = latest.get(key := (each.fingerprint, each.identity), each)
        latest[key] = replace(each, id=each.id or known.id, is_newest=each.at == newest)
    by_fingerprint: Recorded = defaultdict(list)
    for each in latest.values():
        by_fingerprint[each.fingerprint].append(each)
    return by_fingerprint if newest else None


async def link_edits(database: Database, step: StepRow, pending: Sequence[StepRow]) -> None:
    """Give each message whose id the node's input held the identity that it has on record.

    The id alone would not do, since a reducer gives one only after a message has been recorded.
    """
    linked = [(row, *row.earlier) for row in step.messages if row.earlier]
    fingerprints = {fingerprint for _, fingerprint, _ in linked}
    found = await recorded(database, step.session, fingerprints, pending) if linked else None
    for row, fingerprint, equals_after in linked:
        if alike := (found or {}).get(fingerprint):
            by_place = alike[max(0, len(alike) - 1 - equals_after)]
            by_id = (each for each in alike if row.id and each.id == row.id)
            row.identity = next(by_id, by_place).identity
            if row.kind == "said" and row.fingerprint == fingerprint:
                row.kind = "repeat"


async def link_runs(database: Database, step: StepRow, pending: Sequence[StepRow]) -> None:
    """Each of the step's messages is one call as it ran. Tie it to the message that made the call."""
    calls = [row.tools[0].call for row in step.messages]
    callers = await repository.callers(database, step.session, calls)
    for row in (row for each in pending for row in each.messages):
        callers |= {tool.call: row.identity for tool in row.tools if tool.kind == "call"}
    for row, call in zip(step.messages, calls, strict=True):
        row.kind, row.identity = "ran", callers.get(call, row.identity)
