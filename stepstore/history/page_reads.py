"""Reads that serve a page about one session, each in a fixed number of queries."""

from collections.abc import Sequence
from typing import Any

from stepstore.database import Database
from stepstore.history import queries, turn_queries
from stepstore.history.records import EarlyEnd, Spend, Step, Turn
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.reader import BlobReader
from stepstore.values.plain import typed_value, unpack_value

_MOST_INPUTS = 100
_MOST_FAILURES = 1000


class PageReads:
    """Get it from `store.history.page_reads`. It is the viewer's, and may change in any release."""

    def __init__(self, database: Database, blobs: BlobReader, session: SessionRef) -> None:
        self._database = database
        self._blobs = blobs
        self._session = session

    async def turns(self) -> list[Turn]:
        return await turn_queries.turns(self._database, self._session)

    async def step_spends(self) -> dict[str, tuple[str, Spend]]:
        """By `Step.key`: the checkpoint namespace and the spend of each step that called a model."""
        return await turn_queries.step_spends(self._database, self._session)

    async def failures(self) -> Sequence[Step]:
        """The latest steps that failed by themselves, and those of the root that were cancelled."""
        return await queries.failures(self._database, self._session, _MOST_FAILURES)

    async def early_ends(self) -> list[EarlyEnd]:
        return await turn_queries.early_ends(self._database, self._session)

    async def unstarted_inputs(self) -> dict[str, Any]:
        """By `graph_run_id`: the input of each run that no worker has taken."""
        blobs = await turn_queries.unstarted_inputs(self._database, self._session, _MOST_INPUTS)
        contents = await self._blobs.contents(set(blobs.values()))
        return {name: typed_value(unpack_value(contents[blob])) for name, blob in blobs.items()}

    async def likely_positions(self, search: str) -> list[int]:
        """Those of the messages whose steps have a term of the search, with the most terms first."""
        return await turn_queries.likely_positions(self._database, self._session, search)
