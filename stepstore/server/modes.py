"""Turns a run's stored chunks into the events of the protocol's stream modes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessageChunk, message_chunk_to_message

from stepstore.graphs.stream_shape import with_error
from stepstore.server import shapes
from stepstore.server.json_values import as_plain, stored_error
from stepstore.streams.records import PackedChunk
from stepstore.values.plain import Typed

Event = tuple[str, Any]

_RECORDED_AS = {"messages-tuple": "messages", "lifecycle": "tasks"}
_TOOL_EVENTS = {
    "tool-started": ("on_tool_start", "input", "input"),
    "tool-output-delta": ("on_tool_event", "delta", "data"),
    "tool-finished": ("on_tool_end", "output", "output"),
    "tool-error": ("on_tool_error", "message", "error"),
}


def to_record(modes: Sequence[str], subgraphs: bool) -> tuple[list[str], bool]:
    """LangGraph's own modes for these, and whether its subgraphs' chunks are needed."""
    recorded = dict.fromkeys(_RECORDED_AS.get(mode, mode) for mode in modes)
    return list(recorded), subgraphs or "lifecycle" in modes


def chosen(modes: Sequence[str], wanted: Collection[str]) -> list[str]:
    """Among a run's modes. Readers also ask for `messages-tuple` by the name of its events."""
    if "messages" in wanted and "messages" not in modes:
        wanted = [*wanted, "messages-tuple"]
    return [mode for mode in modes if mode in wanted or not wanted]


class Translator:
    """For one reader of one run."""

    def __init__(
        self,
        modes: Collection[str],
        subgraphs: bool,
        has_more: bool,
        for_dumps: Callable[[Typed], Any],
        revive: Callable[[Typed], Any],
    ) -> None:
        """If the run `has_more`, it has recorded its subgraphs though its caller did not ask."""
        self._modes = modes
        self._subgraphs = subgraphs
        self._has_more = has_more
        self._for_dumps = for_dumps
        self._revive = revive
        self._messages: dict[str | None, Any] = {}
        self._tools: dict[str, str] = {}
        self._calls: dict[str, str] = {}
        self._open: dict[tuple[str, ...], dict[str, Any]] = {}

    @property
    def needs_every_chunk(self) -> bool:
        """Whether an event depends on earlier chunks, which a reader that resumes has had."""
        return not {"messages", "lifecycle", "tools"}.isdisjoint(self._modes)

    def events(self, chunk: PackedChunk) -> Iterator[Event]:
        ns, mode, typed = chunk
        if mode == "tasks" and "lifecycle" in self._modes:
            yield from self._lifecycle(tuple(ns), self._task(typed))
        if ns and self._has_more:
            return
        suffix = "".join(f"|{part}" for part in ns) if self._subgraphs else ""
        if mode == "messages":
            if "messages-tuple" in self._modes:
                yield mode + suffix, self._for_dumps(typed)
            if "messages" in self._modes:
                yield from ((name + suffix, data) for name, data in self._so_far(typed))
        elif mode in self._modes:
            yield mode + suffix, self._data(mode, typed)

    def at_end(self, status: str) -> Iterator[Event]:
        """A subgraph that is still open has ended with the run."""
        how = {"success": "completed", "error": "failed"}.get(status, "interrupted")
        for ns in reversed(list(self._open)):
            yield self._closed(ns, {"event": how})

    def _data(self, mode: str, typed: Typed) -> Any:
        if mode in ("tasks", "debug"):
            data = self._task(typed)
            is_checkpoint = mode == "debug" and data["type"] == "checkpoint"
            return data | {"payload": _with_checkpoints(data["payload"])} if is_checkpoint else data
        data = self._for_dumps(typed)
        if mode == "checkpoints":
            return _with_checkpoints(data)
        return self._tool_event(data) if mode == "tools" else data

    def _task(self, typed: Typed) -> Any:
        return with_error(self._for_dumps(typed), list, stored_error)

    def _tool_event(self, data: dict[str, Any]) -> dict[str, Any]:
        """LangGraph's Python and JavaScript name these differently. Clients read the latter."""
        event, source, target = _TOOL_EVENTS[data["event"]]
        id = data["tool_call_id"]
        name = self._tools.setdefault(id, data.get("tool_name", ""))
        return {"event": event, "toolCallId": id, "name": name, target: data.get(source)}

    def _so_far(self, typed: Typed) -> Iterator[Event]:
        """The older form, in which each event has all of a message so far."""
        message, metadata = self._revive(typed)
        id, is_chunk = message.id, isinstance(message, BaseMessageChunk)
        if id not in self._messages:
            yield "messages/metadata", {id: {"metadata": metadata}}
        if is_chunk and (earlier := self._messages.get(id)):
            message = earlier + message
        self._messages[id] = message if is_chunk else None
        if is_chunk:
            yield "messages/partial", [message_chunk_to_message(message)]
        else:
            yield "messages/complete", [message]

    def _lifecycle(self, ns: tuple[str, ...], task: dict[str, Any]) -> Iterator[Event]:
        """A subgraph starts with its first task, and ends with the task that it runs in."""
        if "result" in task:
            how = "interrupted" if task.get("interrupts") else "completed"
            ending = (
                {"event": "failed", "error": task["error"]} if task["error"] else {"event": how}
            )
            for inner in [each for each in self._open if _task_of(each) == task["id"]]:
                yield self._closed(inner, ending)
            return
        if call := _only_tool_call(task.get("input")):
            self._calls[task["id"]] = call
        if ns and ns not in self._open:
            known: dict[str, Any] = {"namespace": ns}
            if call := self._calls.get(_task_of(ns)):
                known["tool_call_id"] = call
            self._open[ns] = known
            yield "|".join(["lifecycle", *ns]), {"event": "started", **known}

    def _closed(self, ns: tuple[str, ...], ending: dict[str, Any]) -> Event:
        return "|".join(["lifecycle", *ns]), ending | self._open.pop(ns)


def _task_of(ns: tuple[str, ...]) -> str:
    """Each part is `node:task id`, or a number where a task calls several graphs."""
    return next((part.rpartition(":")[2] for part in reversed(ns) if ":" in part), "")


def _only_tool_call(given: Any) -> str | None:
    """The call that a tool node's input names, if it names just one."""
    calls = given
    if isinstance(given, dict) and "tool_call" in given:
        calls = [given["tool_call"]]
    elif isinstance(given, dict) and isinstance(given.get("messages"), list) and given["messages"]:
        last = as_plain(given["messages"][-1])
        calls = last.get("tool_calls") if isinstance(last, dict) else None
    is_one = isinstance(calls, list) and len(calls) == 1 and isinstance(calls[0], dict)
    return calls[0].get("id") if is_one and calls[0].get("type") == "tool_call" else None


def _with_checkpoints(data: dict[str, Any]) -> dict[str, Any]:
    tasks = [
        task | {"checkpoint": shapes.checkpoint(task["state"]), "state": None}
        if isinstance(task.get("state"), dict)
        else task
        for task in data["tasks"]
    ]
    return data | {
        "tasks": tasks,
        "checkpoint": shapes.checkpoint(data["config"]),
        "parent_checkpoint": shapes.checkpoint(data["parent_config"]),
    }
