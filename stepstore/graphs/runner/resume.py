"""Decides which activity gets the value of a `Command(resume=...)` that names no interrupt."""

from collections.abc import Collection
from typing import Any

from langgraph.types import PregelExecutableTask

from stepstore.upstream import keys


class ResumeValue:
    """In plain LangGraph the first `interrupt()` takes the value, so only one activity may get it."""

    def __init__(self, asked: dict[str, set[str]] | None = None, lent_to: str | None = None):
        self.asked = asked or {}
        """The ids of the interrupts that each task was waiting on, until it has run again."""
        self._lent_to = lent_to

    def carry(self) -> tuple[dict[str, set[str]], str | None]:
        """The arguments with which another process makes the same object."""
        return self.asked, self._lent_to

    def offer(self, task: PregelExecutableTask, value: Any) -> Any:
        """The value if the task is to get it, or else None."""
        configurable = task.config["configurable"]
        if value is None or task.id in self.asked:
            return value
        # A parent task that only passed on a subgraph's interrupt has its id in this namespace.
        is_lent = self._lent_to not in (None, task.id)
        if is_lent or any(each not in configurable["checkpoint_ns"] for each in self.asked):
            return None
        self._lent_to = task.id
        return value

    def forget_if_dropped(self, asked: Collection[str], scheduled: Collection[str]) -> None:
        """`Command(resume=..., goto=...)` may replace the tasks that asked. Another gets the value."""
        if not any(task_id in scheduled for task_id in asked):
            self.asked = {key: ids for key, ids in self.asked.items() if key not in asked}

    def settle(self, task: PregelExecutableTask, was_taken: bool) -> None:
        if was_taken:
            task.config["configurable"][keys.SCRATCHPAD].get_null_resume(True)
        if self._lent_to == task.id:
            self._lent_to = None
        if answered := self.asked.pop(task.id, None):
            self.asked = {key: left for key, ids in self.asked.items() if (left := ids - answered)}
