"""How far an export has come. Users keep these as text, so their form is a stored format."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self
from uuid import UUID

from stepstore.errors import ConfigurationError

_VERSION = 1
_SNAPSHOT = re.compile(r"\d{1,19}:\d{1,19}:(\d{1,19}(,\d{1,19})*)?")
_REMEDY = "To export every step again, start without it."


@dataclass(frozen=True, slots=True)
class Cursor:
    subject: str
    """A digest of the store, the namespace and the filters of its export."""
    at: datetime
    snapshot: str
    """Postgres's, which tells the writes that had begun by then but were not yet committed."""
    passes: dict[UUID, int]
    """The reconciler's count, for each run that had unsettled steps. Settling changes no row."""

    def to_text(self) -> str:
        fields = {"v": _VERSION, "subject": self.subject, "at": self.at.isoformat()}
        passes = {str(run): count for run, count in self.passes.items()}
        return json.dumps({**fields, "snapshot": self.snapshot, "passes": passes})

    @classmethod
    def from_text(cls, text: str, subject: str) -> Self:
        try:
            fields = json.loads(text)
            if type(fields["v"]) is int and fields["v"] > _VERSION:
                raise ConfigurationError("The cursor is from a later release. Upgrade stepstore.")
            passes = {UUID(run): int(count) for run, count in fields["passes"].items()}
            at = datetime.fromisoformat(fields["at"])
            cursor = cls(fields["subject"], at, fields["snapshot"], passes)
            is_whole = bool(
                fields["v"] == _VERSION and at.tzinfo and _SNAPSHOT.fullmatch(cursor.snapshot)
            )
        except (ValueError, TypeError, KeyError, AttributeError):
            is_whole = False
        if not is_whole:
            raise ConfigurationError(f"That is not the cursor of an export. {_REMEDY}")
        if cursor.subject != subject:
            raise ConfigurationError(
                "The cursor is of an export with another store, namespace, session or filter, so "
                f"going on from it would miss steps. {_REMEDY}"
            )
        return cursor
