"""Collects the model calls of one attempt at one step."""

import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from uuid import UUID

from stepstore._util.concurrency import setting
from stepstore._util.states import state_copy
from stepstore.sessions.records import RunContext
from stepstore.usage import results
from stepstore.usage.records import Usage
from stepstore.usage.usage import is_from_cache, read_usage, response_id

logger = logging.getLogger("stepstore")

_MOST_PROMPTS = 20  # A node may loop over thousands of items, with a prompt for each.
_MOST_STATES = 8  # Or over thousands of threads, whose states must not all stay in memory.


@dataclass(slots=True)
class Caller:
    """The attempt that calls are billed to."""

    namespace: str
    graph: str | None
    node: str
    key: str
    attempt: int | None
    """None outside Temporal, where the attempt is the one that ends next."""
    now: Callable[[], datetime]
    context: Callable[[], Awaitable[RunContext]] | None
    """Registers its session and run, for calls that are written by themselves."""
    model: str | None = None
    """The model of a response that names none."""
    group: object = None
    """Calls are written along with any statement of this group."""
    graph_run: UUID | None = None
    agent: str | None = None


@dataclass(eq=False, slots=True)
class Call:
    """One request to a provider."""

    number: int
    at: datetime
    passes: list[Usage]
    id: str | None = None
    """Of the message or the response, by which a later result is known to repeat it."""
    watched: bool = True
    """False if it was only found in a result, so that it may have been counted before."""
    done: bool = True
    """False while its stream is open."""
    by_langchain: str | None = None
    """The class of the LangChain model that has reported it."""
    agent: str | None = None
    """Set if a named agent made it that runs within the step, and has no steps of its own."""
    mark: int | None = None
    """A keyed digest of `id`, fixed when its rows are first written."""
    nonce: int = field(default_factory=lambda: 1 + secrets.randbelow(2**30))
    saved: object = None
    """Its passes, agent and outcome when its rows were last written."""


class Meter:
    """Any thread may report to it, also after the attempt has ended."""

    def __init__(
        self, origin: Caller, arguments: Iterable[Any], on_change: Callable[["Meter"], None]
    ) -> None:
        self.origin = origin
        self.calls: list[Call] = []
        self.prompts: list[str] = []
        """Each system prompt that a model was given, once, also if its call then failed."""
        self.failed: bool | None = None
        """None until the attempt has ended."""
        self.outer = current_meter.get()
        """That of the step within which this one runs, such as a subgraph's node."""
        self.depth: int = self.outer.depth + 1 if self.outer else 0
        self.langchain_runs: dict[Any, Any] = self.outer.langchain_runs if self.outer else {}
        self.langchain_handler: Any = None
        self.watches_clients = False
        """Whether the patched model SDKs report to it. LangChain's callback always does."""
        self._on_change = on_change
        self._given: Any = list(map(state_copy, arguments))
        self._loaded: deque[Any] = deque(maxlen=_MOST_STATES)
        self._known_ids: set[str] = set()
        self._known_totals: set[tuple[int, int]] = set()
        self._known_models: set[str | None] = set()

    def running(self) -> AbstractContextManager[None]:
        return setting(current_meter, self)

    def set_input(self, *arguments: Any) -> None:
        """For a step whose input can be read only once it has begun."""
        self._given = list(map(state_copy, arguments))

    def add_input(self, state: Any) -> None:
        """For a node that was sent only an argument, and then asks for the state."""
        if self._given is not None:
            self._given.append(state_copy(state))

    def add_loaded(self, state: Any) -> None:
        """A graph within the step has loaded a checkpoint, whose responses the step may return."""
        if self.failed is None:
            self._loaded.append(state_copy(state))
        if self.outer:
            self.outer.add_loaded(state)

    def add(self, passes: list[Usage], **details: Any) -> Call:
        call = Call(len(self.calls), self.origin.now(), passes, **details)
        self.calls.append(call)
        self.changed(call)
        return call

    def add_prompt(self, text: str) -> None:
        if text and text not in self.prompts and len(self.prompts) < _MOST_PROMPTS:
            self.prompts.append(text)

    def changed(self, call: Call) -> None:
        self.know(call.id, call.passes[0])
        if call.done or self.failed is not None:
            self._on_change(self)

    def know(self, id: str | None, usage: Usage) -> None:
        """Note a response as counted, so that it is not counted again in a step's result."""
        self._known_totals.add(usage.totals)
        self._known_models.add(usage.model)
        if id:
            self._known_ids.add(id)
        if self.outer:
            self.outer.know(id, usage)

    def add_fetched(self, passes: list[Usage], id: str | None) -> None:
        """A response that was asked for earlier. It may be fetched often, and counts once."""
        if id and id not in self._known_ids:
            # Such a row is never updated, so it waits to learn how the attempt ends.
            self.add(passes, id=id, watched=False, done=False)

    def read_result(self, result: Any) -> None:
        """Count the responses in a result that no watched client has reported."""
        known = self._known_totals - {(0, 0)}
        models = set(self._known_models) if known else set()
        given = [self._given, list(self._loaded)]
        try:
            for response in results.new_responses(result, given, self._known_ids):
                own, *others = read_usage(response)
                if is_from_cache(response):
                    continue
                # Beside known calls, a node may have copied their counts or added them up.
                if own.totals in known or (known and not (own.model or own.provider)):
                    continue
                if results.is_bare(response) and _may_sum_up(
                    own.model, models | results.models_in(given)
                ):
                    continue
                own = replace(own, model=own.model or self.origin.model)
                self.add([own, *others], id=response_id(response), watched=False)
        except Exception:
            logger.warning("Tokens in the result of %s are not counted.", self.origin.node)

    def end(self, *, failed: bool) -> None:
        self.failed, self._given = failed, None
        self._loaded.clear()
        if self.calls:
            self._on_change(self)

    def unsaved(self) -> list[Call]:
        ready = (call for call in list(self.calls) if call.done or self.failed is not None)
        return [call for call in ready if call.saved != (call.passes, call.agent, self.failed)]


def _may_sum_up(model: str | None, counted: set[str | None]) -> bool:
    """Whether it may be a model that was counted. Providers add a date, as in `gpt-4o-2024-08-06`."""
    return any(not model or (each or "").startswith(model) for each in counted)


current_meter: ContextVar[Meter | None] = ContextVar("stepstore_meter", default=None)
