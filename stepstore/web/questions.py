"""Finds what a session waits for, and which agent and tool are asking."""

from dataclasses import dataclass
from typing import Any

from stepstore.history.reads import History
from stepstore.history.records import Step
from stepstore.web.outline import Node, Outliner, outline


@dataclass(frozen=True, slots=True)
class Question:
    step: Step
    value: Node
    tools: list[str]
    """Those that were running when it asked."""
    calls_to_approve: list[tuple[str, Node]]
    """The name and the arguments of each."""


async def open_questions(history: History, session_id: str) -> list[Question]:
    waiting = await history.questions(session_id)
    if not waiting:
        return []
    since = min(step.started_at for step in waiting)
    recent = [step async for step in history.stream(session_id, since=since)]
    asking = {step.key: step for step in (*recent, *waiting) if step.status != "completed"}
    # A subgraph's question is also that of each node around it. The innermost one really asked.
    steps = sorted(asking.values(), key=lambda step: len(step.checkpoint_ns))
    await history.preload(steps)
    open_keys, open_ids = {step.key for step in waiting}, set()
    asked: dict[str, Question] = {}
    for step, details in zip(steps, await history.details(steps), strict=True):
        for interrupt in await history.interrupts(step):
            if isinstance(interrupt, dict):
                id, value = str(interrupt.get("id")), interrupt.get("value")
                asked[id] = Question(step, outline(value), details.tools, _calls_to_approve(value))
                if step.key in open_keys:
                    open_ids.add(id)
    return [question for id, question in asked.items() if id in open_ids]


def _calls_to_approve(value: Any) -> list[tuple[str, Node]]:
    """Those in a request of LangChain's `HumanInTheLoopMiddleware`."""
    requests = value.get("action_requests") if isinstance(value, dict) else None
    outliner = Outliner()
    return [
        (str(each["name"]), outliner.node(each.get("args"), 0))
        for each in (requests[:100] if isinstance(requests, list) else ())
        if isinstance(each, dict) and "name" in each
    ]
