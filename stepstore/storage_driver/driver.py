"""The StorageDriver that Temporal's SDK calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import UInt64Value
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriver,
    StorageDriverActivityInfo,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverSelectContext,
    StorageDriverStoreContext,
)

from stepstore._util.concurrency import LARGE
from stepstore._util.metrics import Metrics
from stepstore.database import Database
from stepstore.errors import ClaimError, TooLargeError
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.claims import DRIVER_NAME, Claim
from stepstore.storage_driver.codecs import Converters, missing_codec
from stepstore.storage_driver.handoff import handoff, seconds_left
from stepstore.storage_driver.read_ahead import ReadAhead
from stepstore.storage_driver.writer import BlobWriter

A = TypeVar("A")
T = TypeVar("T")

_REPLAY_NAMESPACE = "ReplayNamespace"
# Temporal's default limit on a payload is 2 MiB, counted with its envelope.
FITS_INLINE = 2_000_000
# Only a larger payload is copied in a thread, since that doubles the time of a copy.
_LONG_COPY = 16 * 1024 * 1024
_DATA_TAG = b"\x12"


async def to_content(payload: Payload) -> bytes:
    """A payload as the bytes of a blob."""
    data = payload.data
    if len(data) <= LARGE or payload.external_payloads or len(UnknownFieldSet(payload)):
        return payload.SerializeToString(deterministic=True)
    # The same bytes. Protobuf would copy them twice while holding the GIL, which `join` releases.
    head = Payload(metadata=payload.metadata).SerializeToString(deterministic=True)
    length = UInt64Value(value=len(data)).SerializeToString()[1:]
    return await _copy(len(data), b"".join, [head, _DATA_TAG, length, data])


async def from_content(content: bytes) -> Payload:
    return await _copy(len(content), Payload.FromString, content)


async def _copy(size: int, work: Callable[[A], T], data: A) -> T:
    return await asyncio.to_thread(work, data) if size > _LONG_COPY else work(data)


class Driver(StorageDriver):
    def __init__(
        self,
        database: Database,
        reader: ReadAhead,
        writer: BlobWriter,
        bodies: Bodies,
        converters: Converters,
        metrics: Metrics,
        namespace: Callable[[], str],
        *,
        read_only: bool = False,
    ) -> None:
        self._database = database
        self._reader = reader
        self._writer = writer
        self._bodies = bodies
        self._converters = converters
        self._metrics = metrics
        self._namespace = namespace
        self._read_only = read_only

    def name(self) -> str:
        return DRIVER_NAME

    def type(self) -> str:
        return DRIVER_NAME

    def select(self, context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        """Keep a payload inline if the store is down, since a failed store runs the node again."""
        attempt = handoff.get()
        if not attempt:
            return self
        # Heartbeats must get through while a result waits for the store. No history keeps them.
        inline = attempt.node_ended if _is_heartbeat(context.target) else attempt.keep_inline
        return None if inline and payload.ByteSize() < FITS_INLINE else self

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        target = context.target
        namespace = (target and target.namespace) or context.namespace or self._namespace()
        if self._read_only or namespace == _REPLAY_NAMESPACE:
            # A Replayer throws its commands away, so nothing will present these claims.
            return [StorageDriverClaim({"replay": "1"}) for _ in payloads]
        attempt, stays_encoded = handoff.get(), self._converters.needs_context(namespace)
        scope_name = (target and target.id) or ""
        if attempt and _is_heartbeat(target):
            scope_name = attempt.workflow_id  # Heartbeat details name only an activity id.

        async def store_one(item: tuple[bytes, bool]) -> StorageDriverClaim:
            content, encoded = item

            async def write() -> Claim:
                if attempt and attempt.committed and attempt.committed[0] == content:
                    blob = attempt.committed[1]
                    attempt.committed = None
                else:
                    blob = await self._writer.put(
                        namespace, scope_name, content, ciphertext=stays_encoded
                    )
                return Claim(await self._bodies.store_id(), blob, encoded)

            return StorageDriverClaim(
                (await self._database.with_retries(write, seconds_left())).to_data()
            )

        with self._metrics.timing("store"):
            try:
                plain = [await self._decoded(namespace, payload) for payload in payloads]
            except TooLargeError as error:
                if attempt and _is_heartbeat(target):
                    attempt.refusal = error
                raise
            return await _each(store_one, plain)

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        async def retrieve_one(claim: Claim) -> Payload:
            content = await self._database.with_retries(lambda: self._read(claim), seconds_left())
            payload = await from_content(content)
            if not claim.encoded:
                return payload
            # The SDK will decode this payload with its client's codec, so encode it with that one.
            codec = self._converters.codec(self._namespace())
            if codec is None:
                raise missing_codec(self._namespace())
            (encoded,) = await codec.encode([payload])
            return encoded

        with self._metrics.timing("retrieve"):
            return await _each(retrieve_one, [Claim.from_data(c.claim_data) for c in claims])

    async def _read(self, claim: Claim) -> bytes:
        store = await self._bodies.store_id()
        if claim.store != store:
            raise ClaimError(
                f"Blob {claim.blob.hex} belongs to the store {claim.store}, but "
                f"{self._database.label} is {store}. Check the database URL and the schema."
            )
        return await self._reader.read(claim.blob)

    async def _decoded(self, namespace: str, payload: Payload) -> tuple[bytes, bool]:
        """The content to store, and whether it was decoded. Ciphertext would not make a small diff."""
        codec = self._converters.codec(namespace)
        stays_encoded = self._converters.needs_context(namespace)
        # Check the size before the codec decodes it. Without a codec, skip this: reading `data`
        # copies it.
        if codec:
            self._writer.check_size(len(payload.data), ciphertext=True)
        decoded = [payload]
        # Without its context, such a codec would encode again under the wrong key.
        if codec and not stays_encoded:
            try:
                decoded = await codec.decode([payload])
            except Exception:  # Headers arrive plain, and some codecs reject those.
                decoded = [payload]
        encoded = len(decoded) == 1 and decoded[0] is not payload and decoded[0] != payload
        content = await to_content(decoded[0] if encoded else payload)
        self._writer.check_size(len(content), ciphertext=stays_encoded)
        return content, encoded


def _is_heartbeat(target: object) -> bool:
    """Whether the SDK is storing an activity's heartbeat details."""
    return isinstance(target, StorageDriverActivityInfo) and not target.run_id


async def _each(work: Callable[[A], Awaitable[T]], items: Sequence[A]) -> list[T]:
    if len(items) == 1:
        return [await work(items[0])]
    tasks = [asyncio.ensure_future(work(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
