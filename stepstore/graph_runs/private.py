"""A run's private columns pass through the codec, and stay out of the blobs and of Temporal."""

from stepstore.database import Database
from stepstore.graph_runs import repository
from stepstore.storage_driver.codecs import Converters

_PLAIN, _ENCODED = b"\0", b"\1"


async def seal(converters: Converters, namespace: str, thread: str, data: bytes) -> bytes:
    if converters.codec(namespace):
        return _ENCODED + await converters.encode(namespace, thread, data)
    return seal_plain(data)


def seal_plain(data: bytes) -> bytes:
    return _PLAIN + data


async def unseal(converters: Converters, namespace: str, thread: str, stored: bytes) -> bytes:
    if stored.startswith(_ENCODED):
        return await converters.decode(namespace, thread, stored[1:])
    return stored[1:]


async def seal_again(
    converters: Converters, namespace: str, thread: str, stored: bytes, *, encoded: bool
) -> bytes:
    data = await unseal(converters, namespace, thread, stored)
    return await seal(converters, namespace, thread, data) if encoded else _PLAIN + data


async def store_again(
    database: Database, converters: Converters, namespace: str, *, encoded: bool
) -> None:
    """Those of a namespace's open runs, with the codec's current key or without the codec."""
    for row in await repository.open_runs(database, namespace):
        for column, old in (await repository.private_columns(database, row.id)).items():
            new = await seal_again(converters, namespace, row.thread, old, encoded=encoded)
            await repository.replace_private(database, row.id, column, old, new)
