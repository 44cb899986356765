"""The names that LangGraph keeps for itself among a graph's channels and a task's writes.

Checkpoints hold these names, so LangGraph cannot change them. Importing this imports no LangGraph.
"""

START, END = "__start__", "__end__"
ROOT = "__root__"
"""The one channel of a state that has no keys, such as a bare list of messages."""
PREVIOUS = "__previous__"
"""What an entrypoint saved in its last run."""
SENDS = "__pregel_tasks"
TO_NODE, JOIN = "branch:to:", "join:"
"""These start `branch:to:NODE`, and `join:A+B:NODE` for a node that waits for A and B."""

# A task's writes also have these, which are no channels.
ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
RETURN, NO_WRITES = "__return__", "__no_writes__"

NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"
"""The writes of the `Command` that a graph is called with are stored under this task."""


def is_trigger(name: str) -> bool:
    """Whether a channel only says which nodes run next."""
    return name.startswith(("branch:", JOIN, SENDS))


def is_state(name: str) -> bool:
    """Whether a channel is part of the state, and neither a trigger nor the graph's raw input."""
    return name != START and not is_trigger(name)


def is_state_key(name: str) -> bool:
    """Whether a write goes to a key that the user has named."""
    return not (name.startswith("__") or is_trigger(name))
