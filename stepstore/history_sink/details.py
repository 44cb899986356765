"""What a step was seen to do that neither its input nor its update shows."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self
from uuid import UUID

from cachetools import LRUCache

from stepstore.conversations.tool_runs import ToolRuns
from stepstore.database import Database
from stepstore.history_sink.rows import AttemptRow
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.writer import BlobBatch


@dataclass(frozen=True, slots=True)
class StepDetails:
    """The system prompts that a step gave its models, and the names of the tools that it ran."""

    system_prompts: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    """In order. A tool that ran twice is named twice."""

    @classmethod
    def observed(cls, system_prompts: Iterable[str], tool_runs: ToolRuns) -> Self:
        runs = list(tool_runs.values())
        own = set(map(id, runs))
        outermost = (run.name for run in runs if id(run.outer) not in own)
        return cls(list(system_prompts), list(outermost))

    def pack(self) -> bytes:
        fields = {"v": 1, "system_prompts": self.system_prompts, "tools": self.tools}
        return json.dumps(fields, ensure_ascii=False).encode(errors="surrogatepass")

    @classmethod
    def unpack(cls, content: bytes) -> Self:
        fields = json.loads(content)
        return cls(fields["system_prompts"], fields["tools"])


class DetailsWriter:
    """Details are content, so they go in a blob. A session's steps with equal details share it."""

    def __init__(self, database: Database) -> None:
        # Without this, each step would ask Postgres whether the blob is still there. If gc has
        # taken it, the row's foreign key fails, and the write starts again with empty caches.
        self._stored: LRUCache[UUID, bool] = database.cached(LRUCache(50_000))
        self._last_prompt: LRUCache[int, UUID] = database.cached(LRUCache(10_000))

    async def add(
        self, batch: BlobBatch, row: AttemptRow, session: Scope, details: StepDetails
    ) -> Callable[[], None]:
        """Point the row at its details. Call the result once the batch is committed."""
        if not (details.system_prompts or details.tools):
            return lambda: None
        content = details.pack()
        blob = row.details = session.digest(content)
        if not self._stored.get(blob):
            # A prompt that has the date in it is stored as a diff from the one before.
            previous = self._last_prompt.get(session.id) if details.system_prompts else None
            await batch.add(session, content, previous=previous, near=())

        def remember() -> None:
            self._stored[blob] = True
            if details.system_prompts:
                self._last_prompt[session.id] = blob

        return remember
