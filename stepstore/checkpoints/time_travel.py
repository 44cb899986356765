"""Finds the checkpoint that followed a step."""

from typing import Any

from stepstore.checkpoints import repository
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Query
from stepstore.database import Database
from stepstore.errors import NotFoundError
from stepstore.history_sink.records import Step
from stepstore.history_sink.values import typed_value


async def config_after(database: Database, step: Step) -> dict[str, Any]:
    if checkpoint_id := await repository.checkpoint_after(database, step):
        place = {"thread_id": step.session_id, "checkpoint_ns": step.checkpoint_ns}
        return {"configurable": {**place, "checkpoint_id": checkpoint_id}}
    raise NotFoundError(
        f"Step {step.number} has no checkpoint. Compile the graph with stepstore.WorkflowSaver() "
        "or store.checkpointer(), and keep its checkpoints when pruning."
    )


async def state_after(
    database: Database, reader: ThreadReader, step: Step
) -> dict[str, Any] | None:
    """Channels as they are stored. A DeltaChannel needs its reducer, so only a graph shows it."""
    if checkpoint_id := await repository.checkpoint_after(database, step):
        query = Query(step.session_id, step.checkpoint_ns, checkpoint_id, limit=1)
        for saved in await reader.page(step.namespace, query):
            hidden = ("branch:", "join:", "__pregel", "__start__")
            return {
                name: typed_value(value)
                for name, value in saved.values.items()
                if not name.startswith(hidden)
            }
    return None
