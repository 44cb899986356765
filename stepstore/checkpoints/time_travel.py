"""Finds the checkpoint that followed a step."""

from typing import Any

from stepstore.checkpoints import repository
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Query, Saved
from stepstore.database import Database
from stepstore.errors import NeedsGraphError, NotFoundError
from stepstore.history.records import Step
from stepstore.values.plain import typed_value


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
    """Channels as they are stored."""
    if checkpoint_id := await repository.checkpoint_after(database, step):
        query = Query(step.session_id, step.checkpoint_ns, checkpoint_id, limit=1)
        for saved in await reader.page(step.namespace, query):
            _require_whole(saved, step)
            hidden = ("branch:", "join:", "__pregel", "__start__")
            return {
                name: typed_value(value)
                for name, value in saved.values.items()
                if not name.startswith(hidden)
            }
    return None


def _require_whole(saved: Saved, step: Step) -> None:
    """Between its snapshots, a DeltaChannel that has been written has no stored value."""
    counters = typed_value(saved.metadata).get("counters_since_delta_snapshot") or {}
    written = typed_value(saved.head)["channel_versions"]
    if missing := sorted(name for name in counters if name in written and name not in saved.values):
        raise NeedsGraphError(
            f"After step {step.number}, only the graph's reducer can rebuild the DeltaChannel "
            f"{', '.join(map(repr, missing))}. Use graph.aget_state(await store.config_at(step))."
        )
