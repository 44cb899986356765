"""Gathers what the page of one session shows."""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stepstore.errors import StepstoreError
from stepstore.history.reads import History
from stepstore.history.records import Attempt, Fork, Input, Run, Session, Step
from stepstore.web import conversation, timeline
from stepstore.web.outline import Node, outline

MESSAGES_PER_PAGE = 500
_MOST_RUNS = 10_000
_MOST_ATTEMPTS = 50


@dataclass(frozen=True, slots=True)
class Question:
    step: Step
    value: Node


def version_of(session: Session, messages: int) -> str:
    """It changes when the page would."""
    return hashlib.sha256(ascii((session, messages)).encode()).hexdigest()[:16]


async def attempts_of(history: History, step: Step) -> list[Attempt]:
    # Their errors may need a codec that this process lacks; the step still shows.
    with suppress(StepstoreError):
        return (await history.attempts(step))[-_MOST_ATTEMPTS:]
    return []


async def read_conversation(
    history: History,
    session: Session,
    steps: list[Step],
    forks: list[Fork],
    start: int,
    total: int,
    search: str,
) -> dict[str, Any]:
    """A page of messages from the position `start`, or why they cannot be read."""
    name = session.session_id
    try:
        messages = await history.messages(name, limit=MESSAGES_PER_PAGE, offset=start - 1)
        events: list[Input | Fork] = [*forks, *await history.inputs(name, kind="resume")]
        questions = await _questions(history, session) if session.status == "waiting" else []
    except StepstoreError as error:
        return {"said": [], "questions": [], "unreadable": str(error)}
    ends = {"is_first": start == 1, "is_last": start + MESSAGES_PER_PAGE > total}
    said = await asyncio.to_thread(conversation.lay_out, messages, events, steps, search, **ends)
    return {"said": said, "questions": questions, "unreadable": None}


async def _questions(history: History, session: Session) -> list[Question]:
    # A subgraph's question is also that of the node that called it.
    asked = {
        str(interrupt.get("id")): Question(step, outline(interrupt.get("value")))
        for step in await history.questions(session.session_id)
        for interrupt in await history.interrupts(step)
        if isinstance(interrupt, dict)
    }
    return list(asked.values())


async def read_timeline(
    history: History,
    session: Session,
    steps: list[Step],
    forks: list[Fork],
    *,
    is_first: bool,
    is_last: bool,
) -> list[timeline.Section]:
    runs = await history.runs(session.session_id, limit=_MOST_RUNS) if session.runs else []
    sections = timeline.lay_out(
        steps,
        {step.number: await attempts_of(history, step) for step in steps if step.attempt > 1},
        {run.run_id: run for run in runs},
        forks,
        now=datetime.now(UTC),
        waiting=session.status == "waiting" and is_last,
        is_first=is_first,
    )

    def is_on_this_page(run: Run) -> bool:
        after_start = is_first or (steps and run.started_at >= steps[0].started_at)
        return bool(after_start and (is_last or run.started_at < steps[-1].started_at))

    # A run can fail before its first step, and that is worth seeing.
    drawn = {section.run for section in sections}
    for run in runs:
        if not run.steps and run not in drawn and is_on_this_page(run):
            earlier = sum(other.started_at <= run.started_at for other in sections)
            sections.insert(earlier, timeline.Section(run, run.started_at))
    return sections
