"""Finds this store's claims anywhere in a message from Temporal."""

from collections.abc import Iterator
from uuid import UUID

from google.protobuf import json_format
from google.protobuf.message import Message
from temporalio.api.common.v1 import Header, Payload
from temporalio.api.sdk.v1 import ExternalStorageReference
from temporalio.converter import PayloadCodec, WithSerializationContext

from stepstore._util.text import first_line
from stepstore.errors import ClaimError
from stepstore.storage_driver.claims import (
    BLOBS_HEADER,
    DRIVER_NAME,
    REFERENCE_TYPE,
    Claim,
    claims_of_header,
    marked_reference,
)
from stepstore.storage_driver.codecs import CODEC_SETTING
from stepstore.upstream import temporal as upstream

_REFERENCE_MARKERS = (REFERENCE_TYPE, upstream.REFERENCE_MARKER.encode(), BLOBS_HEADER.encode())


async def claims_in(message: Message, store_id: str, codec: PayloadCodec | None) -> set[UUID]:
    """Raises ClaimError on any reference that might be ours and cannot be read."""
    claims = []
    for found in _payloads(message):
        if isinstance(found, str):
            claims += claims_of_header(found)
        elif (reference := await _reference(found, codec)) and reference.driver_name == DRIVER_NAME:
            claims.append(Claim.from_data(reference.claim_data))
    return {claim.blob for claim in claims if claim.store == store_id}


def _payloads(message: Message) -> Iterator[Payload | str]:
    """Payloads and the keys of headers. Walks every field, to cover those of a later Temporal.

    A message whose bytes hold no sign of a reference is skipped, which is much faster.
    """
    if isinstance(message, Header):
        yield from message.fields
    if isinstance(message, Payload):
        yield message
        return
    serialized = message.SerializeToString()
    if not any(marker in serialized for marker in _REFERENCE_MARKERS):
        return
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _payloads(value)
        elif field.message_type:
            for item in value.values() if hasattr(value, "values") else value:
                if isinstance(item, Message):
                    yield from _payloads(item)


async def _reference(
    payload: Payload, codec: PayloadCodec | None
) -> ExternalStorageReference | None:
    marked = marked_reference(payload)
    try:
        if marked and payload.metadata.get("messageType") != REFERENCE_TYPE:
            if codec is None or isinstance(codec, WithSerializationContext):
                raise ValueError(
                    f"it is encoded, and needs a context-free codec in {CODEC_SETTING}"
                )
            (payload,) = await codec.decode([marked])
        if payload.metadata.get("messageType") == REFERENCE_TYPE:
            return json_format.Parse(
                payload.data, ExternalStorageReference(), ignore_unknown_fields=True
            )
        if marked:
            raise ValueError("its form is unknown")
    except Exception as error:
        raise ClaimError(f"A storage reference cannot be read: {first_line(error)}.") from error
    return None
