"""Checks that everything which Temporal, a step or a checkpoint points at can be read."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from temporalio.converter import ActivitySerializationContext

from stepstore._util.concurrency import Progress, concurrently
from stepstore._util.text import escape_id, first_line
from stepstore.database import LONG, Database
from stepstore.errors import BlobError, ConfigurationError, NotFoundError
from stepstore.memories.records import describe_item
from stepstore.memories.repository import all_contents
from stepstore.memories.sealing import Sealer
from stepstore.retention import queries, repository
from stepstore.retention.records import BlobToVerify
from stepstore.retention.survey import Survey
from stepstore.sessions.namespace_repository import list_namespaces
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
    memories: int = 0
    """The items of `store.memories()` that were read, which only `deep` does."""
    unreadable_memories: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.problems or self.unreadable_memories)


async def verify(
    database: Database,
    survey: Survey,
    reader: BlobReader,
    bodies: Bodies,
    sealer: Sealer,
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
    if deep:
        await _read_memories(database, sealer, report)
    return report


async def _read_memories(database: Database, sealer: Sealer, report: VerifyReport) -> None:
    for namespace in await list_namespaces(database):
        async for item in all_contents(database, namespace.name):
            report.memories += 1
            try:
                json.loads(await sealer.json_text(namespace.name, item.body))
                await sealer.vectors(namespace.name, item)
            except (ConfigurationError, ValueError) as error:
                problem = f"{describe_item(item.path, item.key)}: {first_line(error)}"
                report.unreadable_memories.append(problem)


async def _decode_in_context(
    converters: Converters, blob: UUID, content: bytes, given: dict[str, Any]
) -> None:
    """Under a codec with a serialization context, a blob's content is itself still encoded."""
    context = ActivitySerializationContext(**given)
    codec = converters.of(context.namespace).with_context(context).payload_codec
    try:
        if codec:
            await codec.decode([await from_content(content)])
    except Exception as error:
        raise BlobError(blob, f"needs a key that the codec lacks: {first_line(error)}") from error
