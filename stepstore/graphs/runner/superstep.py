"""What a loop knows of its current superstep that no pending write says."""

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(slots=True)
class Superstep:
    """Each dict and set goes by task id."""

    started_at: datetime
    """By Temporal's clock, for its steps."""
    began: float = field(default_factory=time.time)
    """By this machine's clock, for its timeouts."""
    replays: bool = False
    """The checkpoint has pending writes from an earlier run, but its tasks run again all the same."""
    is_reloaded: bool = False
    ended: dict[str, Exception] = field(default_factory=dict)
    """The tasks that have asked a question, or have sent a Command to the parent graph."""
    reloaded: set[str] = field(default_factory=set)
    """Those of `ended` that ended before a reload, and are not to be stored or streamed again."""
    handled: dict[str, BaseException] = field(default_factory=dict)
    """The errors that have gone to a handler. A checkpoint keeps only their text."""
    routing: dict[str, Any] = field(default_factory=dict)
    """The output of each subgraph whose conditional edges are running."""
    stored_outputs: dict[str, tuple[str, str, list[str]]] = field(default_factory=dict)
    """The namespace and id of each one's last checkpoint, and the keys whose values that holds."""
    failures: dict[str, int] = field(default_factory=dict)
    """How often each subgraph has failed and been tried again."""
    deadlines: dict[str, float] = field(default_factory=dict)
    """When each subgraph times out or, if it is `pausing`, is tried again."""
    pausing: set[str] = field(default_factory=set)
    attempts: dict[str, int] = field(default_factory=dict)
    """How often each unfinished task has been started in the loop's own process."""
    reissued: dict[str, int] = field(default_factory=dict)
    """How often each task's activity was started anew, since no worker ran it."""

    def forget_output(self, task_id: str) -> None:
        self.routing.pop(task_id, None)
        self.stored_outputs.pop(task_id, None)
