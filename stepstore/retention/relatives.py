"""Finds the runs that can hold a session's content: its workflows', and their parents and children.

A parent receives its child's result and a child its parent's input, inline or as a claim.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from stepstore._util.temporal import Namespace, quoted
from stepstore._util.text import escape_id
from stepstore.database import Database
from stepstore.retention.claim_holders import children_in
from stepstore.retention.records import ClaimHolder
from stepstore.sessions import repository as sessions
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.repository import has_blobs


@dataclass(frozen=True, slots=True)
class _Link:
    """A run that is still to be visited, and how it was reached."""

    run: ClaimHolder
    is_parent: bool = False
    through: tuple[str, ...] = ()
    """The workflow ids that lead from the session to this one. Empty for the session's own."""


@dataclass
class RelatedRuns:
    """`gather` walks from a session's runs to their parents and children, and fills the fields."""

    database: Database
    temporal: Namespace
    erased: Collection[int]
    """The ids of the sessions that are to go."""
    blobs_only: bool
    """Set when the histories stay in Temporal. A relative then matters only if it has blobs."""
    is_closed: dict[ClaimHolder, bool] = field(default_factory=dict)
    """Each run that Temporal still has, the session's own first and the most distant last."""
    scopes: list[SessionRef] = field(default_factory=list)
    """The scopes of the parents and children, whose blobs go too."""
    obstacles: list[str] = field(default_factory=list)

    async def gather(self, runs: Iterable[ClaimHolder]) -> None:
        """Start from these runs, and from every other run of their workflow ids."""
        own = sorted(runs, key=str)
        own_ids = {run.name for run in own}
        pending = deque(_Link(run) for run in own)
        seen: set[ClaimHolder] = set()
        listed: dict[str, dict[ClaimHolder, WorkflowExecutionInfo]] = {}
        while pending:
            link = pending.popleft()
            if link.run in seen or (link.through and link.run.name in own_ids):
                continue
            scope = None
            if link.through:
                scope = await sessions.find(self.database, self.temporal.name, link.run.name)
            owns_blobs = scope is not None and await has_blobs(self.database, scope.id)
            matters = not (link.through and self.blobs_only) or owns_blobs
            if scope and (others := await self._other_sessions(scope)):
                seen.add(link.run)
                self.obstacles += [_describe_obstacle(link, other) for other in others if matters]
                continue
            if scope and matters:
                self.scopes.append(scope)
            for run, info in (await self._runs(link, listed)).items():
                if run not in seen:
                    seen.add(run)
                    if matters:
                        self.is_closed[run] = info.HasField("close_time")
                    pending += await self._links(link, run, info)
            seen.add(link.run)

    async def _other_sessions(self, scope: SessionRef) -> list[SessionRef]:
        served = await sessions.served_by(self.database, scope.id)
        return [session for session in served if session.id not in self.erased]

    async def _runs(
        self, link: _Link, listed: dict[str, dict[ClaimHolder, WorkflowExecutionInfo]]
    ) -> dict[ClaimHolder, WorkflowExecutionInfo]:
        """The runs of the link's workflow id that are to go. `listed` caches Temporal's answers."""
        name = link.run.name
        run_ids = [link.run.run_id]
        if name not in listed:
            run_ids.append("")  # The latest run, which visibility may not list yet.
            async for page in self.temporal.runs(f"WorkflowId = {quoted(name)}"):
                run_ids += [info.execution.run_id for info in page]
        runs = listed.setdefault(name, {})
        for run_id in run_ids:
            if ClaimHolder("run", name, run_id) not in runs and (
                described := await self.temporal.describe_run(name, run_id)
            ):
                info = described.workflow_execution_info
                runs[ClaimHolder("run", name, info.execution.run_id)] = info
        if not link.through:
            return runs
        # A relative's id may have been used for other work too. The runs that continue, retry or
        # reset one another share their first run's id. An open run is included
        # either way, since erase must not delete the blobs of an id that is in use.
        first = runs[link.run].first_run_id if link.run in runs else link.run.run_id
        return {
            run: info
            for run, info in runs.items()
            if info.first_run_id == first or not info.HasField("close_time")
        }

    async def _links(
        self, link: _Link, run: ClaimHolder, info: WorkflowExecutionInfo
    ) -> list[_Link]:
        through = (*link.through, run.name)
        links = []
        if info.HasField("parent_execution"):
            parent = info.parent_execution
            links.append(
                _Link(ClaimHolder("run", parent.workflow_id, parent.run_id), True, through)
            )
        if link.is_parent and self.blobs_only:
            return links
        events = await self.temporal.events(run.name, run.run_id, 1) or ()
        return links + [_Link(child, False, through) for child in children_in(events)]


def _describe_obstacle(link: _Link, session: SessionRef) -> str:
    line = f"workflow {escape_id(link.through[-1])}"
    if earlier := [escape_id(name) for name in link.through[:-1]]:
        line += f" (reached through {', '.join(earlier)})"
    return (
        f"{link.run}, {'the parent' if link.is_parent else 'a child'} of {line}, also served "
        f"session {escape_id(session.name)}; erase both in one command"
    )
