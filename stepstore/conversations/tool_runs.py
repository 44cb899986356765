"""Observes the tools that a step runs, through LangChain's callbacks."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any
from uuid import UUID

from stepstore._util.concurrency import setting
from stepstore._util.json_text import to_json
from stepstore._util.states import equal, outer_copy
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import Author, agent_in

AGENT_NAME = "lc_agent_name"
"""The key in a config's metadata under which LangChain names an agent."""


@dataclass(slots=True)
class ToolRun:
    call_id: str
    name: str
    arguments: Any
    metadata: Mapping[str, Any]
    outer: "ToolRun | None"
    began: float = field(default_factory=time.monotonic)
    duration: timedelta | None = None
    """None until it has ended."""


ToolRuns = dict[UUID, ToolRun]
"""By LangChain's id of each run."""

_runs: ContextVar[ToolRuns | None] = ContextVar("stepstore_tool_runs", default=None)
_latest: ContextVar[ToolRun | None] = ContextVar("stepstore_tool_run", default=None)
_handler: ContextVar[Any] = ContextVar("stepstore_tool_handler", default=None)


@contextmanager
def watching(runs: ToolRuns) -> Iterator[None]:
    """Add to `runs` each tool that the code within runs for a model's call."""
    handler = _registered_handler() if "langchain_core.tools" in sys.modules else None
    with setting(_runs, runs), setting(_handler, handler):
        yield


def author_of(checkpoint_ns: str, metadata: Mapping[str, Any], graph_name: str | None) -> Author:
    """For a graph that the calling code starts now, or is a node of."""
    if not (checkpoint_ns and (tool := _running_tool())):
        return Author(agent_in(checkpoint_ns))
    if agent_in(checkpoint_ns) != tool.metadata.get("langgraph_node"):
        return Author(agent_in(checkpoint_ns), tool.call_id)  # A subgraph of the tool's graph.
    # A graph with no name of its own inherits that of the agent which has the tool.
    name = metadata.get(AGENT_NAME)
    is_own = isinstance(name, str) and name != tool.metadata.get(AGENT_NAME)
    return Author(name if is_own else graph_name or tool.name, tool.call_id)


def _running_tool() -> ToolRun | None:
    run = _latest.get()
    while run and run.duration is not None:
        run = run.outer
    return run


def edited_calls(runs: ToolRuns, node_input: NodeInput) -> Any:
    """The calls that ran otherwise than the model made them, as an update with a message each."""
    last = {run.call_id: run for run in runs.values() if run.call_id}
    calls = [
        {"id": id, "name": run.name, "args": run.arguments}
        for id, run in last.items()
        if isinstance(run.arguments, dict)
        and (made := node_input.call(id))
        and not (made.name == run.name and equal(made.arguments, run.arguments))
    ]
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    return json.loads(to_json({"messages": messages})) if messages else None


class _Callbacks:
    # Called inline, it sets `_latest` in the very context that the tool's code then inherits.
    run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True
    ignore_retry = ignore_custom_event = True

    def on_tool_start(self, serialized: Any, _: str, *, run_id: UUID, **given: Any) -> None:
        runs, id = _runs.get(), given.get("tool_call_id")
        if runs is not None and isinstance(id, str):
            arguments = outer_copy(given.get("inputs"), 4)
            name, metadata = str(serialized.get("name")), given.get("metadata") or {}
            runs[run_id] = ToolRun(id, name, arguments, metadata, _running_tool())
            _latest.set(runs[run_id])

    def on_tool_end(self, _: Any, *, run_id: UUID, **given: Any) -> None:
        if run := (_runs.get() or {}).get(run_id):
            run.duration = timedelta(seconds=time.monotonic() - run.began)

    on_tool_error = on_tool_end


@cache
def _registered_handler() -> Any:
    base = import_module("langchain_core.callbacks").BaseCallbackHandler
    import_module("langchain_core.tracers.context").register_configure_hook(_handler, False)
    return type("ToolWatcher", (_Callbacks, base), {})()
