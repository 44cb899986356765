"""Gathers what the page of one step shows."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepstore.errors import StepstoreError
from stepstore.history.records import Attempt, Step
from stepstore.history_sink.details import StepDetails
from stepstore.store import Stepstore
from stepstore.web.outline import Node, outline

_MOST_ATTEMPTS = 50


@dataclass(frozen=True, slots=True)
class Part:
    """One of a step's values, or why it cannot be read."""

    value: Node | None
    problem: str | None = None


class StepPage:
    def __init__(self, store: Stepstore) -> None:
        self._history = store.history
        self.readers: dict[str, Callable[[Step], Awaitable[Any]]] = {
            "error": self._history.error,
            "interrupts": self._history.interrupts,
            "system_prompt": self._system_prompt,
            "delta": self._history.delta,
            "input": store.input_at,
            "state": partial(store.state_at, unreduced=True),
        }

    async def read(self, step: Step) -> dict[str, Any]:
        history = self._history
        near = await history.steps(step.session_id, limit=3, offset=max(step.number - 2, 0))
        names = [name for name in self.readers if name != "state" or step.kind != "activity"]
        attempts: list[Attempt] = []
        details = StepDetails()
        # These may need a codec that this process lacks, which the parts then say.
        with suppress(StepstoreError):
            attempts = (await history.attempts(step))[-_MOST_ATTEMPTS:]
            (details,) = await history.details([step])
        return {
            "parts": {name: await self._part(name, step) for name in names},
            "tools": details.tools,
            "attempts": [(each, each.error and outline(each.error)) for each in attempts],
            "neighbours": {each.number - step.number: each.key for each in near},
        }

    async def _system_prompt(self, step: Step) -> str | list[str] | None:
        (details,) = await self._history.details([step])
        prompts = details.system_prompts
        return prompts[0] if len(prompts) == 1 else prompts or None

    async def _part(self, name: str, step: Step) -> Part:
        try:
            value = await self.readers[name](step)
        except StepstoreError as error:
            return Part(None, str(error))
        absent = value is None or (name == "interrupts" and not value)
        return Part(None if absent else await asyncio.to_thread(outline, value))
