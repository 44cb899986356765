"""The claim that Temporal's history holds in place of a payload."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self
from uuid import UUID

from temporalio.api.common.v1 import Payload
from temporalio.api.sdk.v1 import ExternalStorageReference

from stepstore.errors import ClaimError
from stepstore.upstream.temporal import REFERENCE_MARKER

DRIVER_NAME = "stepstore"
REFERENCE_TYPE = ExternalStorageReference.DESCRIPTOR.full_name.encode()
"""The `messageType` of the payload in which the SDK wraps a claim."""
_VERSION = "1"


def marked_reference(payload: Payload) -> Payload | None:
    """A reference that may have passed through the codec, without the mark that says so."""
    if payload.metadata.get(REFERENCE_MARKER) != b"true":
        return None
    metadata = {k: v for k, v in payload.metadata.items() if k != REFERENCE_MARKER}
    return Payload(metadata=metadata, data=payload.data)


@dataclass(frozen=True, slots=True)
class Claim:
    store: str
    blob: UUID
    encoded: bool
    """The payload came through the codec, and goes back through it on the way out."""

    def to_data(self) -> dict[str, str]:
        data = {"v": _VERSION, "store": self.store, "blob": self.blob.hex}
        return {**data, "encoded": "1"} if self.encoded else data

    @classmethod
    def from_data(cls, data: Mapping[str, str]) -> Self:
        blob = data.get("blob", "")
        if data.get("v") != _VERSION:
            raise ClaimError(
                f"The claim on blob {blob[:64]!r} has the unknown version "
                f"{data.get('v', '')[:16]!r}. Upgrade stepstore."
            )
        if not (
            re.fullmatch("[0-9a-f]{32}", blob)
            and re.fullmatch("[0-9a-f]{8}", data.get("store", ""))
            and data.get("encoded", "1") == "1"
        ):
            raise ClaimError(f"The claim on blob {blob[:64]!r} is malformed.")
        return cls(data["store"], UUID(blob), "encoded" in data)


def claimed_blob(reference: Payload) -> UUID | None:
    """The blob that a reference names, if it is ours. The driver has accepted it already."""
    if reference.metadata.get("messageType") != REFERENCE_TYPE:
        return None
    fields = json.loads(reference.data)
    return UUID(fields["claimData"]["blob"]) if fields.get("driverName") == DRIVER_NAME else None


BLOBS_HEADER = "stepstore-blobs:"


def blobs_header(store: str, blobs: Iterable[UUID]) -> dict[str, Payload]:
    """A claim on the blobs that an activity's input names. No codec hides a header's key from gc."""
    key = f"{BLOBS_HEADER}{_VERSION}:{store}:{','.join(blob.hex for blob in blobs)}"
    return {key: Payload(metadata={"encoding": b"binary/null"})}


def claims_of_header(key: str) -> list[Claim]:
    if not key.startswith(BLOBS_HEADER):
        return []
    version, _, rest = key.removeprefix(BLOBS_HEADER).partition(":")
    store, _, blobs = rest.partition(":")
    return [Claim.from_data({"v": version, "store": store, "blob": b}) for b in blobs.split(",")]
