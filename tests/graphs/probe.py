"""Drives a graph as a user would, and notes all that comes back in a form that can be compared."""

import re
from collections import Counter, defaultdict

from langchain_core.messages import BaseMessage
from langgraph.config import get_config
from langgraph.types import StateSnapshot
from pydantic import ValidationError

PATTERNS = {}
"""For each name, a function that returns a graph and the script to run on it."""
calls = defaultdict(Counter)
"""How often each thread's nodes have counted themselves."""

_IDS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b")
_TIMES = ("timestamp", "created_at", "modified_at")


def pattern(build):
    assert build.__name__ not in PATTERNS
    PATTERNS[build.__name__] = build
    return build


def count(name):
    """In a node: how often it has got here in this thread, this time included."""
    counter = calls[get_config()["configurable"]["thread_id"]]
    counter[name] += 1
    return counter[name]


def runs(*inputs, **options):
    """The script that gives a graph these inputs, one after another."""

    async def script(probe):
        for given in inputs:
            await probe.run(given, **options)

    return script


class Probe:
    def __init__(self, app, thread):
        self.app = app
        self.thread = thread
        self.config = {"configurable": {"thread_id": thread}}
        self.notes = []
        self.compares_history = True

    def note(self, what, value):
        text = _IDS.sub("ID", repr(_plain(value))).replace(self.thread, "THREAD")
        self.notes.append(f"{what}: {text}")

    def with_config(self, config):
        configurable = {**self.config["configurable"], **config.get("configurable", {})}
        return {**config, "configurable": configurable}

    async def run(self, given, config={}, *, modes=(), parallel=False, subgraphs=True, **options):  # noqa: B006
        """With `parallel`, nodes end in any order."""
        chunks, first = [], len(self.notes)
        stream = self.app.astream(
            given,
            self.with_config(config),
            stream_mode=["updates", "values", *modes],
            subgraphs=subgraphs,
            **options,
        )
        try:
            async for chunk in stream:
                chunks.append(chunk)
                self.note("chunk", chunk)
        except Exception as error:
            self.note("error", error)
        if parallel:
            self.notes[first:] = sorted(self.notes[first:])
        return chunks

    async def invoke(self, given, config={}, **options):  # noqa: B006
        try:
            result = await self.app.ainvoke(given, self.with_config(config), **options)
        except Exception as error:
            result = error
        self.note("result", result)
        return result

    async def state(self, config=None, **options):
        snapshot = await self.app.aget_state(config or self.config, **options)
        self.note("state", snapshot)
        return snapshot

    async def history(self, **options):
        found = [each async for each in self.app.aget_state_history(self.config, **options)]
        for snapshot in found:
            self.note("history", snapshot)
        return found

    async def update(self, values, config=None, **options):
        try:
            return await self.app.aupdate_state(config or self.config, values, **options)
        except Exception as error:
            self.note("update", error)

    async def follow(self, script):
        await script(self)
        try:
            if self.compares_history:
                await self.history()
        except ValidationError as error:  # LangGraph cannot show a state that its schema refuses.
            self.note("history", error)
        return self.notes


def _plain(value):
    if isinstance(value, StateSnapshot):
        metadata = {k: v for k, v in (value.metadata or {}).items() if k != "parents"}
        tasks = [
            (t.name, t.error and str(t.error), t.interrupts, t.result, t.state) for t in value.tasks
        ]
        has_parent = bool(value.parent_config)
        return _plain([value.values, value.next, metadata, tasks, value.interrupts, has_parent])
    if isinstance(value, BaseException):
        return type(value), str(value).split("For further information")[0]
    if isinstance(value, BaseMessage):
        shown = value.model_dump(exclude={"id", "response_metadata"})
        return type(value).__name__, _plain(shown), bool(value.id)
    if isinstance(value, dict):
        if "counters_since_delta_snapshot" in value:
            counters = value["counters_since_delta_snapshot"].items()
            value = value | {"counters_since_delta_snapshot": {k: list(v) for k, v in counters}}
        items = sorted(value.items(), key=lambda item: repr(item[0]))
        return {key: _plain(item) for key, item in items if key not in _TIMES}
    if isinstance(value, set | frozenset):
        return type(value), sorted(value, key=repr)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value
