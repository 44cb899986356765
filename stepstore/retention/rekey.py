"""Passes every key and body through the codec again, and clears what was stored around it."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass, field

from stepstore.database import Row
from stepstore.errors import ConfigurationError
from stepstore.history_sink.content import CopyPolicy
from stepstore.retention.copies import HAS_COPY, Copies
from stepstore.retention.job import Job
from stepstore.retention.rewrite import empty_trash, replace_body
from stepstore.storage_driver.scopes import SCOPE_COLUMNS, Scope
from stepstore.storage_driver.sealing import CODEC_SETTING

_SCOPES = f"""
SELECT {SCOPE_COLUMNS} FROM stepstore._scope s
WHERE id > :after AND namespace = ANY (:namespaces) ORDER BY id LIMIT 500
"""
_COUNT_PLAIN = f"""
WITH scopes AS (SELECT id, key_sealed FROM stepstore._scope WHERE namespace = ANY (:namespaces))
SELECT
    (SELECT count(*) FROM stepstore._attempt WHERE session IN (SELECT id FROM scopes) AND {HAS_COPY}),
    (SELECT count(*) FROM stepstore._blob WHERE scope IN (SELECT id FROM scopes) AND NOT sealed),
    (SELECT count(*) FROM scopes WHERE NOT key_sealed)
"""


@dataclass
class RekeyReport:
    keys: int = 0
    bodies: int = 0
    copies: int = 0
    """Steps whose plain copy of a delta or an error was cleared or redacted."""
    plain_namespaces: list[str] = field(default_factory=list)
    """Those that have no codec, and stay so."""
    failures: dict[str, str] = field(default_factory=dict)
    """Objects under the old key that could not be deleted, each with why."""


async def encoded_namespaces(job: Job, own: str) -> list[str]:
    """Those that need a codec. Until any does, a process's codec is meant for its own."""
    rows = await job.fetch("SELECT name, has_codec FROM stepstore._namespace")
    return [row["name"] for row in rows if row["has_codec"]] or [
        own for row in rows if row["name"] == own and job.blobs.converters.codec(own)
    ]


async def count_plain(job: Job, namespaces: Sequence[str]) -> tuple[int, int, int]:
    """How many copies, bodies and keys have not passed through a codec."""
    ((copies, bodies, keys),) = await job.fetch(_COUNT_PLAIN, namespaces=namespaces)
    return copies, bodies, keys


async def rekey(job: Job, own: str, policy: CopyPolicy) -> RekeyReport:
    blobs, report = job.blobs, RekeyReport()
    encoded = await encoded_namespaces(job, own)
    # With a codec that is meant for another namespace, moving a value would encode it here.
    only_redacts = blobs.scopes.restricts_copy and not blobs.converters.codec(own)
    redacted = [own] if only_redacts and await blobs.scopes.has_codec(own) is False else []
    if redacted:
        encoded = [name for name in encoded if blobs.converters.codec(name)]
    if not (encoded or redacted) or not all(map(blobs.converters.codec, encoded)):
        raise ConfigurationError(
            f"rekey needs a namespace that has been used, and {CODEC_SETTING} with a codec that "
            "decodes the old key and encodes with the new."
        )
    await job.require_s3_url()
    async with job.logged("rekey") as details, job.lease():
        for name in encoded:
            # A codec that cannot encode must fail before other writers are made to need it.
            await blobs.converters.unseal(name, "", await blobs.converters.seal(name, "", b"probe"))
        await job.fetch(
            "UPDATE stepstore._namespace SET has_codec = has_codec OR name = ANY (:encoded), "
            "restricts_copy = restricts_copy OR name = ANY (:redacted)",
            encoded=encoded,
            redacted=redacted,
        )
        # Copies go first, because moving a value can pin a body that is still plain.
        if blobs.scopes.restricts_copy or not policy.keeps_copies:
            copies = Copies(job, policy)
            async for row in scopes_of(job, [*encoded, *redacted]):
                report.copies += await copies.renew(row)
                job.progress(f"Cleared {report.copies:,} copies")
        async for row in scopes_of(job, encoded):
            scope = await blobs.scopes.from_row(row)
            await blobs.scopes.seal_key(scope)
            report.keys += 1
            report.bodies += await pass_bodies_again(job, scope, sealed=True)
            job.progress(f"Encoded {report.bodies:,} bodies")
        plain = await job.fetch("SELECT name FROM stepstore._namespace WHERE NOT has_codec")
        report.plain_namespaces = sorted(row["name"] for row in plain)
        report.failures = (await empty_trash(job))[1]
        details |= asdict(report) | {"failures": len(report.failures)}
    return report


async def scopes_of(job: Job, namespaces: Sequence[str]) -> AsyncIterator[Row]:
    async for page in job.pages(_SCOPES, -1, namespaces=namespaces):
        for row in page:
            yield row


async def pass_bodies_again(job: Job, scope: Scope, *, sealed: bool) -> int:
    """Store a scope's bodies through the codec, or without it. Returns how many."""
    owned = await job.fetch(
        "SELECT id FROM stepstore._blob WHERE scope = :id AND (sealed OR :sealed)",
        id=scope.id,
        sealed=sealed,
    )
    for listed in owned:
        (row,) = await job.fetch("SELECT * FROM stepstore._blob WHERE id = :id", **listed)
        await replace_body(job, scope, row["id"], await job.blobs.bodies.load(scope, row), sealed)
    return len(owned)
