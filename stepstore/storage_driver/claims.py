"""The claim that Temporal's history holds in place of a payload."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from uuid import UUID

from stepstore.errors import ClaimError

DRIVER_NAME = "stepstore"
_VERSION = "1"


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
