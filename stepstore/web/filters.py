"""The filters that the list of sessions and the charts share."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from starlette.requests import Request

from stepstore._util.text import unescape_id
from stepstore.history.reads import History
from stepstore.history.records import Spend
from stepstore.sessions.labels import parse_labels
from stepstore.web import parameters

_TEXTS = ("q", "status", "graph", "since", "until", "failed", "failed_tool")


@dataclass(frozen=True, slots=True)
class Filters:
    typed: dict[str, Any]
    """As the address has them, for forms and links."""
    labels: dict[str, str]
    since: datetime | None
    until: datetime | None

    @classmethod
    def of(cls, request: Request, labels: list[str], **changed: str) -> Self:
        typed = parameters.texts(request, *_TEXTS) | changed
        times = parameters.time_range(typed["since"], typed["until"])
        return cls({**typed, "label": labels}, parse_labels(labels) or {}, *times)

    @property
    def arguments(self) -> dict[str, Any]:
        """For `History.sessions`."""
        return {
            "search": unescape_id(self.typed["q"]),
            "labels": self.labels,
            "since": self.since,
            "until": self.until,
            "status": self.typed["status"],
            "graph": self.typed["graph"],
            "has_failed_step": bool(self.typed["failed"]),
            "has_failed_tool_call": bool(self.typed["failed_tool"]),
        }

    @property
    def are_set(self) -> bool:
        return any(self.typed.values())

    @property
    def ask_about_steps(self) -> bool:
        """Indexes cannot answer such filters, so each session has to be summed up."""
        return any(self.typed[name] for name in ("status", "graph", "failed", "failed_tool"))

    async def total(self, history: History) -> tuple[int, Spend]:
        """How many sessions match, and all that those have spent."""
        among = await history.matching(**self.arguments)
        (row,) = await history.costs(among=among)
        return len(among), spend_in(row)


def spend_in(row: dict[str, Any]) -> Spend:
    """From a row of `History.costs`."""
    return Spend(row["input_tokens"] + row["output_tokens"], row["cost"], row["unpriced_calls"])
