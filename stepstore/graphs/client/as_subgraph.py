"""A node that calls a remote graph with its own config gets what a subgraph would give it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from langgraph.errors import GraphInterrupt
from langgraph.types import Command, GraphOutput, Interrupt

from stepstore._util.text import name_digest
from stepstore.graphs.config import normalized, thread_of
from stepstore.graphs.values import Values
from stepstore.upstream import keys
from stepstore.upstream.channels import INTERRUPT

_OF_THE_PARENT = ("thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id")


def is_from_node(config: Any) -> bool:
    configurable = config.get("configurable") if isinstance(config, Mapping) else None
    return isinstance(configurable, Mapping) and keys.TASK_ID in configurable


def detached(config: Any, values: Values) -> dict[str, Any]:
    """A node's config without what ties it to its own graph, or cannot leave its process."""

    def own(section: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in section.items()
            if key not in _OF_THE_PARENT
            and not str(key).startswith((keys.PREFIX, "langgraph_"))
            and values.can_dump(value)
            and not values.left_out(value)
        }

    given = normalized(config)
    kept = {
        key: given[key] for key in ("tags", "recursion_limit", "max_concurrency") if key in given
    }
    thread = {"thread_id": thread_of(given)}
    return kept | {
        "metadata": own(given.get("metadata") or {}),
        "configurable": own(given["configurable"]) | thread,
    }


@dataclass(frozen=True, slots=True)
class ParentTask:
    configurable: Mapping[str, Any]
    thread: str | None
    child_thread: str
    """The same for each attempt at the task, and for its resume."""

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None if the node has named another thread, which then stands by itself."""
        configurable = config["configurable"]
        thread, own = thread_of(config), configurable[keys.RUNTIME].execution_info.thread_id
        if thread != (None if own is None else str(own)):
            return None
        nth = configurable[keys.SCRATCHPAD].subgraph_counter()
        place = name_digest(configurable[keys.TASK_ID], str(nth)).hex
        return cls(configurable, thread, f"{thread or 'stepstore-call'}/{place}")

    def context(self, values: Values) -> Any:
        context = self.configurable[keys.RUNTIME].context
        return context if values.can_dump(context) and not values.left_out(context) else None

    def resume(self, waiting: tuple[Interrupt, ...]) -> Command[Any] | None:
        """What to go on with after an earlier call has paused. Pauses again without an answer."""
        if not waiting:
            return None
        by_id = self.configurable.get(keys.RESUME_MAP) or {}
        if answers := {each.id: by_id[each.id] for each in waiting if each.id in by_id}:
            return Command(resume=answers)
        if (answer := self.configurable[keys.SCRATCHPAD].get_null_resume(True)) is not None:
            return Command(resume=answer)
        return pause(waiting)


def interrupts_in(output: Any) -> tuple[Interrupt, ...]:
    if isinstance(output, GraphOutput):
        return output.interrupts
    return tuple(output.get(INTERRUPT, ())) if isinstance(output, dict) else ()


def pause(interrupts: tuple[Interrupt, ...]) -> NoReturn:
    raise GraphInterrupt(interrupts)
