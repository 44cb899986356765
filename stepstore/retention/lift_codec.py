"""Lets processes without a codec use a namespace again."""

from functools import partial

from stepstore._util.concurrency import Progress
from stepstore.api_rows import documents
from stepstore.database import LONG, Connection, Database
from stepstore.errors import RefusedError, UnavailableError
from stepstore.graph_runs import private
from stepstore.memories import repository as items
from stepstore.memories.sealing import Sealer
from stepstore.retention.lease import lease
from stepstore.retention.queries import count_encoded
from stepstore.sessions.namespace_repository import get_namespace, set_namespace
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.codecs import CODEC_SETTING, Converters
from stepstore.storage_driver.repository import scopes_in, wait_for_blob_writes
from stepstore.storage_driver.rewriter import Rewriter
from stepstore.storage_driver.scopes import Scopes


async def lift_codec(
    database: Database,
    converters: Converters,
    scopes: Scopes,
    rewriter: Rewriter,
    bodies: Bodies,
    sealer: Sealer,
    progress: Progress,
    name: str,
    decode: bool,
) -> int:
    """Returns how many blobs and memories had to be decoded."""
    patient = database.with_timeout(LONG)
    async with lease(database):
        if encoded := await count_encoded(patient, name):
            await _check_decodable(database, converters, name, encoded, decode)
            await bodies.require_s3_url()
            await private.store_again(patient, converters, name, encoded=False)
            await sealer.store_again(patient, name, encoded=False)
            async for scope in scopes_in(patient, [name]):
                await rewriter.store_again(scope, encoded=False)
        if decode:
            await documents.store_again(patient, converters, name, encoded=False)
        await database.transact(partial(_lift, name))
        if await count_encoded(patient, name):
            await set_namespace(database, name, has_codec=True)
            raise RefusedError(
                f"A process with the codec is still writing to {name!r}, so the rule stays. "
                "Stop it, and run this again."
            )
        async for scope in scopes_in(patient, [name]):
            if scope.key_encoded:
                await scopes.replace_unused_key(scope)
        database.clear_caches()
        if encoded and (failures := await bodies.empty_trash(progress)):
            raise UnavailableError(
                f"The rule is lifted, but {len(failures):,} replaced objects are still in S3 "
                f"({next(iter(failures.values()))}). `stepstore gc` tries them again."
            )
    return encoded


async def _check_decodable(
    database: Database, converters: Converters, name: str, encoded: int, decode: bool
) -> None:
    if not (converters.codec(name) and decode):
        raise RefusedError(
            f"Namespace {name!r} has {encoded:,} blobs or memories that only its codec can read, "
            f"so the rule stays. To store them unencoded, set {CODEC_SETTING} and add --decode. "
            "Or delete them: blobs go by prune and then gc."
        )
    known = await get_namespace(database, name)
    if converters.needs_context(name) and known and known.in_temporal:
        raise RefusedError(
            f"The codec of {name!r} uses a serialization context, so its payloads are stored as "
            "it encoded them and cannot be decoded here. Prune them, and let gc delete them."
        )


async def _lift(name: str, connection: Connection) -> None:
    # The count that follows then sees every earlier write. A later write of encoded content finds
    # the rule lifted, and sets it again.
    await wait_for_blob_writes(connection)
    await items.wait_for_writes(connection)
    await set_namespace(connection, name, has_codec=False)
