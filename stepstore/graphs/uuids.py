"""Makes `uuid.uuid4()` give the same ids on replay, in a graph's code that runs in a workflow.

Reducers often give ids to what they add, and plain LangGraph never runs them twice. Here a replay
does, and other ids would no longer match those that the nodes have seen.
"""

import os
import uuid
from contextvars import ContextVar
from functools import cache
from random import Random
from types import ModuleType

from temporalio import workflow

source: ContextVar[Random | None] = ContextVar("stepstore_uuids", default=None)
"""Set wherever workflow code runs for a graph."""


@cache
def install() -> None:
    """Replacing `uuid4` itself would miss the modules that have imported it by name."""
    with_seeded_bytes = ModuleType("os")
    vars(with_seeded_bytes).update(vars(os), urandom=_random_bytes)
    vars(uuid)["os"] = with_seeded_bytes


def _random_bytes(count: int) -> bytes:
    # The local activity serializes a checkpoint in a copy of the workflow's context.
    if (random := source.get()) and workflow.in_workflow():
        return random.randbytes(count)
    return os.urandom(count)
