"""Passes every key and body through the codec again, so that an old codec key can be retired."""

from dataclasses import asdict, dataclass, field

from stepstore.errors import ConfigurationError
from stepstore.retention.job import Job
from stepstore.retention.rewrite import empty_trash, replace_body
from stepstore.storage_driver.scopes import SCOPE_COLUMNS
from stepstore.storage_driver.sealing import CODEC_SETTING


@dataclass
class RekeyReport:
    keys: int = 0
    bodies: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """Objects under the old key that could not be deleted, each with why."""


async def rekey(job: Job) -> RekeyReport:
    blobs, report = job.blobs, RekeyReport()
    # A namespace that has never had a codec is left as it is.
    rows = await job.fetch("SELECT name FROM stepstore._namespace WHERE has_codec")
    namespaces = [row["name"] for row in rows]
    if not namespaces or not all(map(blobs.converters.codec, namespaces)):
        raise ConfigurationError(
            f"rekey needs a store that is written through a codec, and {CODEC_SETTING} with a "
            "codec that decodes the old key and encodes with the new."
        )
    await job.require_s3_url()
    async with job.logged("rekey") as details, job.lease():
        async for page in job.pages(
            f"SELECT {SCOPE_COLUMNS} FROM stepstore._scope s "
            "WHERE id > :after AND namespace = ANY (:namespaces) ORDER BY id LIMIT 500",
            -1,
            namespaces=namespaces,
        ):
            for scope_row in page:
                scope = await blobs.scopes.from_row(scope_row)
                await blobs.scopes.seal_key(scope)
                report.keys += 1
                owned = "SELECT id FROM stepstore._blob WHERE scope = :id"
                for listed in await job.fetch(owned, id=scope.id):
                    (row,) = await job.fetch(
                        "SELECT * FROM stepstore._blob WHERE id = :id", **listed
                    )
                    await replace_body(job, scope, row["id"], await blobs.bodies.load(scope, row))
                    report.bodies += 1
                    job.progress(f"Encoded {report.bodies:,} bodies")
        report.failures = (await empty_trash(job))[1]
        details |= asdict(report) | {"failures": len(report.failures)}
    return report
