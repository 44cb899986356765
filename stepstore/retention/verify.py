"""Checks that everything which Temporal, a step or a checkpoint points at can be read."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from temporalio.converter import ActivitySerializationContext

from stepstore._util.concurrency import Progress, concurrently
from stepstore._util.text import escape_id, first_line
from stepstore.database import LONG, Database
from stepstore.errors import BlobError, NotFoundError
from stepstore.retention import queries, repository
from stepstore.retention.records import BlobToVerify
from stepstore.retention.survey import Survey
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import from_content
from stepstore.storage_driver.reader import BlobReader


@dataclass
class VerifyReport:
    """What `store.verify` found."""

    blobs: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    """What is wrong, by blob id."""
    runs: list[str] = field(default_factory=list)
    """The runs and schedules that need one of those blobs, or one that depends on it."""
    sessions: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


async def verify(
    database: Database,
    survey: Survey,
    reader: BlobReader,
    bodies: Bodies,
    converters: Converters,
    deep: bool,
    progress: Progress,
) -> VerifyReport:
    database, report = database.with_timeout(LONG), VerifyReport()
    markers = await survey.mark_all(deleting=False)
    for stored in await repository.holders_of(database, await queries.missing_blobs(database)):
        await markers[stored.namespace].recheck(stored)
    problems = dict.fromkeys(await queries.missing_blobs(database), "is missing")

    async def check(blob: BlobToVerify) -> None:
        try:
            if deep:
                content = await database.with_retries(partial(reader.read, blob.id), 10)
                if blob.codec_context:
                    await _decode_in_context(converters, blob.id, content, blob.codec_context)
            elif blob.url:
                await database.with_retries(partial(bodies.check_exists, blob.url), 10)
        except (BlobError, NotFoundError) as error:
            # Retention may have deleted or rewritten it since it was listed.
            if await queries.is_unchanged(database, blob):
                if isinstance(error, BlobError):
                    problems[error.blob] = error.problem
                else:
                    problems[blob.id] = f"has no readable body: {error}"

    async def check_scope(scope: int) -> None:
        for blob in await queries.blobs_to_verify(database, scope, deep):
            await check(blob)
            report.blobs += 1
        progress(f"Checked {report.blobs:,} blobs")

    async for page in queries.scope_ids(database):
        await concurrently(check_scope, page)

    report.problems = {blob.hex: problem for blob, problem in problems.items()}
    lost = await queries.with_dependents(database, list(problems))
    holders = {stored.holder for stored in await repository.holders_of(database, lost)}
    report.runs = sorted(map(str, holders | await queries.runs_pinning(database, lost)))
    report.sessions = sorted(map(escape_id, await queries.sessions_pinning(database, lost)))
    return report


async def _decode_in_context(
    converters: Converters, blob: UUID, content: bytes, given: dict[str, Any]
) -> None:
    """A codec with a serialization context leaves an inner layer, which `rekey` cannot renew."""
    context = ActivitySerializationContext(**given)
    codec = converters.of(context.namespace).with_context(context).payload_codec
    try:
        if codec:
            await codec.decode([await from_content(content)])
    except Exception as error:
        raise BlobError(blob, f"needs a key that the codec lacks: {first_line(error)}") from error
