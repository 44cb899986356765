"""Checks that everything which Temporal, a step or a checkpoint points at can be read."""

import json
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from temporalio.converter import ActivitySerializationContext

from stepstore.database import Row
from stepstore.errors import BlobError, NotFoundError
from stepstore.retention.job import Job
from stepstore.retention.marks import Holder
from stepstore.retention.rewrite import fresh_reader
from stepstore.retention.survey import mark_all
from stepstore.storage_driver.driver import from_content
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import escape_id, first_line
from stepstore.work import concurrently

_MISSING = """
SELECT DISTINCT wanted.id FROM (
    SELECT blob FROM stepstore._mark UNION ALL SELECT blob FROM stepstore._pin
    UNION ALL SELECT base FROM stepstore._lean
) wanted (id) WHERE NOT EXISTS (SELECT FROM stepstore._blob WHERE id = wanted.id)
"""
_WITH_LEANERS = """
WITH RECURSIVE lost (id) AS (
    SELECT unnest(CAST(:ids AS uuid[]))
    UNION SELECT lean.blob FROM lost,
        LATERAL (SELECT blob FROM stepstore._lean WHERE base = lost.id OFFSET 0) lean
) SELECT id FROM lost
"""
_HOLDERS = """
SELECT * FROM stepstore._holder
WHERE id IN (SELECT holder FROM stepstore._mark WHERE blob = ANY (:ids))
"""
_RECORDED_RUNS = """
SELECT DISTINCT r.id, w.name, w.exact_name FROM stepstore._attempt a
JOIN stepstore._run r ON r.id = a.run JOIN stepstore._scope w ON w.id = r.workflow
WHERE a.input = ANY (:ids) OR a.result = ANY (:ids)
"""
_OWNED = """
SELECT id, object, (
    SELECT CAST(codec_context AS text) FROM stepstore._attempt
    WHERE :deep AND (input = b.id OR result = b.id) AND codec_context IS NOT NULL LIMIT 1
) AS context
FROM stepstore._blob b WHERE scope = :id ORDER BY stored_at
"""
_SESSIONS = """
SELECT name, exact_name FROM stepstore._scope
WHERE id IN (SELECT session FROM stepstore._pin WHERE blob = ANY (:ids))
"""


@dataclass
class VerifyReport:
    blobs: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    """What is wrong, by blob id."""
    runs: list[str] = field(default_factory=list)
    """The runs and schedules that need one of those blobs, or one that leans on it."""
    sessions: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


async def verify(job: Job, deep: bool) -> VerifyReport:
    report = VerifyReport()
    markers = await mark_all(job, deleting=False)
    for row in await job.fetch(_HOLDERS, ids=[row["id"] for row in await job.fetch(_MISSING)]):
        await markers[row["namespace"]].recheck(row)
    problems: dict[UUID, str] = {row["id"]: "is missing" for row in await job.fetch(_MISSING)}
    reader = fresh_reader(job)

    async def check(row: Row) -> None:
        try:
            if deep:
                content = await job.blobs.persist(lambda: reader.read(row["id"]), 10)
                if row["context"]:
                    await _decode_in_context(job, row["id"], content, json.loads(row["context"]))
            elif row["object"]:
                await job.blobs.persist(lambda: job.blobs.bodies.check_exists(row["object"]), 10)
        except (BlobError, NotFoundError) as error:
            # Retention may have deleted or rewritten it since it was listed.
            if await job.fetch(
                "SELECT FROM stepstore._blob WHERE id = :id AND object IS NOT DISTINCT FROM :object",
                id=row["id"],
                object=row["object"],
            ):
                if isinstance(error, BlobError):
                    problems[error.blob] = error.problem
                else:
                    problems[row["id"]] = f"has no readable body: {error}"

    # A scope's blobs in the order of their writing find their bases in the reader's cache.
    async def check_scope(scope: Row) -> None:
        for row in await job.fetch(_OWNED, id=scope["id"], deep=deep):
            await check(row)
            report.blobs += 1
        job.progress(f"Checked {report.blobs:,} blobs")

    async for page in job.pages(
        "SELECT id FROM stepstore._scope WHERE id > :after ORDER BY id LIMIT 1000", -1
    ):
        await concurrently(check_scope, page)

    report.problems = {blob.hex: problem for blob, problem in problems.items()}
    lost = [row["id"] for row in await job.fetch(_WITH_LEANERS, ids=list(problems))]
    holders = {Holder.from_row(row) for row in await job.fetch(_HOLDERS, ids=lost)}
    for row in await job.fetch(_RECORDED_RUNS, ids=lost):
        holders.add(Holder("run", exact_name(row), str(row["id"])))
    report.runs = sorted(map(str, holders))
    report.sessions = sorted(escape_id(exact_name(r)) for r in await job.fetch(_SESSIONS, ids=lost))
    return report


async def _decode_in_context(job: Job, blob: UUID, content: bytes, given: dict[str, Any]) -> None:
    """A codec with a serialization context leaves an inner layer, which `rekey` cannot renew."""
    context = ActivitySerializationContext(**given)
    codec = job.blobs.converters.of(context.namespace).with_context(context).payload_codec
    try:
        if codec:
            await codec.decode([await from_content(content)])
    except Exception as error:
        raise BlobError(blob, f"needs a key that the codec lacks: {first_line(error)}") from error
