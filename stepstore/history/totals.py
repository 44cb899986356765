"""The reads of `store.history` that sum up steps, model calls and storage."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepstore.database import LONG
from stepstore.errors import ConfigurationError
from stepstore.history import queries, total_queries
from stepstore.history.base import Moment, Reads, as_time
from stepstore.history.records import (
    Selection,
    Stats,
)
from stepstore.sessions.labels import checked


class Totals(Reads):
    async def stats(
        self,
        *,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        among: Sequence[int] | None = None,
    ) -> Stats:
        """Totals of nodes, tokens and storage.

        Args:
            since: Only steps and calls from then on, and the storage of sessions active since then.
            until: Only steps and calls before then.
            among: Only these sessions, which `matching` has given.
        """
        selection = self._selection(namespace, labels, since, until, among)
        return await total_queries.stats(self._database.with_timeout(LONG), selection)

    async def costs(
        self,
        by: str | Sequence[str] = (),
        *,
        label: str | None = None,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        among: Sequence[int] | None = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """Sums of model calls, under the names that `token_usage` has.

        With a `limit`, the dearest come first. `cost` leaves out the `unpriced_calls`.

        Args:
            by: Any of day, hour, session_id, graph, agent, node, provider, model and service_tier.
            label: Also sum by the value of this label, which each row then has as `label`.
            since: Only calls from then on. Those of removed sessions count at the start of their day.
            until: Only calls before then.
            among: Only these sessions, which `matching` has given.
        """
        groups = [by] if isinstance(by, str) else list(by)
        known = total_queries.COST_GROUPS
        if unknown := [name for name in groups if name not in known]:
            raise ConfigurationError(
                f"Cannot sum costs by {unknown[0]!r}. Use any of: {', '.join(known)}."
            )
        selection = self._selection(namespace, labels, since, until, among)
        return await total_queries.costs(
            self._database.with_timeout(LONG), selection, groups, label, limit
        )

    async def currency(self) -> str | None:
        """The currency of every cost. None while that of prices from release 0.1 is not stated."""
        return await total_queries.currency(self._database)

    async def storage(self, session_id: object, *, namespace: str | None = None) -> tuple[int, int]:
        """The bytes handed over for a session and its workflows, and the bytes stored."""
        return await queries.storage(self._database, await self._find(session_id, namespace))

    def _selection(
        self,
        namespace: str | None,
        labels: Mapping[str, Any] | None,
        since: Moment | None,
        until: Moment | None,
        among: Sequence[int] | None,
    ) -> Selection:
        namespace = self._namespace_or_default(namespace)
        return Selection(namespace, checked(labels or {}), as_time(since), as_time(until), among)
