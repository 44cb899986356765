"""Gathers what the page of one session shows."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from stepstore.conversations.records import Message
from stepstore.errors import StepstoreError
from stepstore.graph_runs.records import GraphRun
from stepstore.history.page_reads import PageReads
from stepstore.history.reads import History
from stepstore.history.records import Fork, Run, Session, Step
from stepstore.web import conversation, stops, timeline
from stepstore.web.marks import Search
from stepstore.web.questions import Question, open_questions

MESSAGES_PER_PAGE = 500
_MOST_RUNS = 10_000
_MOST_PAGES_SEARCHED = 10


@dataclass(frozen=True, slots=True)
class Overview:
    """It is read before the rest, so that a change while that is read alters the version."""

    session: Session
    messages: int
    steps: int
    graph_runs: list[GraphRun]

    @classmethod
    async def read(cls, history: History, name: str) -> Self:
        session, counts, graph_runs = await asyncio.gather(
            history.session(name), history.counts(name), history.graph_runs(name, limit=_MOST_RUNS)
        )
        return cls(session, *counts, graph_runs)

    @property
    def version(self) -> str:
        """It changes when the page would."""
        state = self.session, self.messages, [run.status for run in self.graph_runs]
        return hashlib.sha256(ascii(state).encode()).hexdigest()[:16]


@dataclass(slots=True)
class MessagePage:
    start: int
    messages: list[Message] = field(default_factory=list)
    next_page_at: datetime | None = None
    other_matches: list[int] = field(default_factory=list)
    """Where each other page starts that is likely to have a match."""
    problem: str | None = None
    """Why the messages cannot be read, such as for want of a codec."""


class SessionPage:
    def __init__(self, history: History, reads: PageReads, overview: Overview, search: str) -> None:
        self._history = history
        self._reads = reads
        self._overview = overview
        self._session = overview.session
        self._name = overview.session.session_id
        self._search = search

    async def messages(self, start: int | None) -> MessagePage:
        """The page from the position `start`, or else the one with the best match, or the first."""
        likely = await self._reads.likely_positions(self._search) if self._search else []
        starts = list(dict.fromkeys(n - (n - 1) % MESSAGES_PER_PAGE for n in likely))
        # The index knows only which step has a word, and one step can add thousands of messages.
        for each in [start] if start else starts[:_MOST_PAGES_SEARCHED] or [1]:
            page = await self._messages_from(each)
            if (
                start
                or len(starts) < 2
                or conversation.any_matches(page.messages, Search(self._search))
            ):
                break
        page.other_matches = sorted(each for each in starts if each != page.start)
        return page

    async def _messages_from(self, start: int) -> MessagePage:
        try:
            limit = MESSAGES_PER_PAGE + 1
            found = await self._history.messages(self._name, limit=limit, offset=start - 1)
        except StepstoreError as error:
            return MessagePage(start, problem=str(error))
        next_page_at = found.pop().created_at if len(found) == limit else None
        return MessagePage(start, found, next_page_at)

    async def panels(
        self, page: MessagePage, steps: list[Step], *, is_first: bool, is_last: bool
    ) -> dict[str, Any]:
        """The conversation and the timeline. `is_first` and `is_last` are about the `steps`."""
        history, name, session = self._history, self._name, self._session
        forks = await history.forks(name) if session.forks else []
        runs = await history.runs(name, limit=_MOST_RUNS) if session.runs else []
        spends, attempts, tools, turns = await asyncio.gather(
            self._reads.step_spends(),
            history.attempts_by_step([step for step in steps if step.attempt > 1]),
            self._tools_of(steps),
            self._reads.turns(),
        )
        is_waiting = session.status == "waiting"
        events: list[conversation.Event] = []
        questions: list[Question] = []
        try:
            events = await self._events(runs, forks)
            questions = await open_questions(history, name) if is_waiting else []
        except StepstoreError as error:
            page.problem = str(error)
        around = conversation.Surroundings(events, turns, steps, spends)
        search = Search(self._search)
        layout = conversation.Layout(page.messages, around, search, is_first=page.start == 1)
        await asyncio.to_thread(layout.build, page.next_page_at)
        order = list(conversation.subagents_in(layout.rows))
        return {
            "rows": layout.rows,
            "matches": layout.matches,
            "best": max(layout.matches, key=lambda said: said.matches, default=None),
            "questions": questions,
            "sections": timeline.lay_out(
                steps,
                attempts,
                runs,
                forks,
                order,
                now=datetime.now(UTC),
                waiting=is_waiting and is_last,
                is_first=is_first,
                is_last=is_last,
            ),
            "spends": spends,
            "tools": tools,
            "agent_names": timeline.agent_names(steps, order),
        }

    async def _events(self, runs: list[Run], forks: list[Fork]) -> list[conversation.Event]:
        history, reads, graph_runs = self._history, self._reads, self._overview.graph_runs
        failed = await reads.failures()
        # Where content is hidden from SQL, a step's row has only the type of its error.
        hidden = [step for step in failed if step.error and ": " not in step.error]
        await history.preload(hidden)
        errors = {step.key: await history.error(step) for step in hidden}
        tools = await self._tools_of(failed)
        failures = [
            stops.FailedStep(step, tools.get(step.key, []), errors.get(step.key, step.error))
            for step in failed
        ]
        unstarted = any(run.started_at is None for run in graph_runs)
        inputs = await reads.unstarted_inputs() if unstarted else {}
        found = stops.find(graph_runs, runs, await reads.early_ends(), failures, inputs)
        return [*forks, *await history.inputs(self._name, kind="resume"), *found]

    async def _tools_of(self, steps: Sequence[Step]) -> dict[str, list[str]]:
        # Their names may need a codec that this process lacks. The steps still show.
        with suppress(StepstoreError):
            found = await self._history.details(steps)
            return {step.key: each.tools for step, each in zip(steps, found, strict=True)}
        return {}
