"""Lets processes without a codec use a namespace again."""

from functools import partial

from temporalio.converter import WithSerializationContext

from stepstore.database import Connection
from stepstore.errors import RefusedError, UnavailableError
from stepstore.retention.job import Job
from stepstore.retention.rekey import pass_bodies_again, scopes_of
from stepstore.retention.rewrite import empty_trash
from stepstore.storage_driver.sealing import CODEC_SETTING

_ENCODED = """
SELECT count(*) FROM stepstore._blob b JOIN stepstore._scope s ON s.id = b.scope
WHERE s.namespace = :name AND (b.sealed OR s.key_sealed)
"""
_SET_RULE = "UPDATE stepstore._namespace SET has_codec = :needed WHERE name = :name"
_IN_TEMPORAL = "SELECT FROM stepstore._namespace WHERE name = :name AND in_temporal"


async def lift_codec(job: Job, name: str, decode: bool) -> int:
    """Returns how many blobs had to be decoded."""
    async with job.lease():
        ((encoded,),) = await job.fetch(_ENCODED, name=name)
        if encoded:
            await _check_decodable(job, name, encoded, decode)
            async for row in scopes_of(job, [name]):
                scope = await job.blobs.scopes.from_row(row)
                await pass_bodies_again(job, scope, sealed=False)
                await job.blobs.scopes.unseal_key(scope)
        await job.database.transact(partial(_lift, name))
        if (await job.fetch(_ENCODED, name=name))[0][0]:
            await job.fetch(_SET_RULE, name=name, needed=True)
            raise RefusedError(
                f"A process with the codec is still writing to {name!r}, so the rule stays. "
                "Stop it, and run this again."
            )
        async for row in scopes_of(job, [name]):
            if row["key_sealed"]:
                await job.blobs.scopes.replace_unused_key(row["scope"])
        job.blobs.forget()
        if encoded and (failures := (await empty_trash(job))[1]):
            raise UnavailableError(
                f"The rule is lifted, but {len(failures):,} replaced objects are still in S3 "
                f"({next(iter(failures.values()))}). `stepstore gc` tries them again."
            )
    return int(encoded)


async def _check_decodable(job: Job, name: str, encoded: int, decode: bool) -> None:
    codec = job.blobs.converters.codec(name)
    if not (codec and decode):
        raise RefusedError(
            f"Namespace {name!r} has {encoded:,} blobs that only its codec can read, so the rule "
            f"stays. To store them unencoded, set {CODEC_SETTING} and add --decode. Or prune "
            "them, and let gc delete them."
        )
    if isinstance(codec, WithSerializationContext) and await job.fetch(_IN_TEMPORAL, name=name):
        raise RefusedError(
            f"The codec of {name!r} uses a serialization context, so its payloads are stored as "
            "it encoded them and cannot be decoded here. Prune them, and let gc delete them."
        )
    await job.require_s3_url()


async def _lift(name: str, connection: Connection) -> None:
    # This waits for the writes under way, so the count that follows sees them. A later write of
    # encoded content finds the rule lifted, and sets it again.
    await connection.fetch("LOCK TABLE stepstore._blob IN SHARE MODE")
    await connection.fetch(_SET_RULE, {"name": name, "needed": False})
