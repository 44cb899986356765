"""Finds the checkpoint that followed a step."""

from typing import Any

from stepstore.checkpoints.reader import Query, ThreadReader
from stepstore.errors import NotFoundError
from stepstore.history_sink.records import Step
from stepstore.history_sink.sink import Sink
from stepstore.history_sink.values import typed_value
from stepstore.text import name_digest

# Of several children, the step's own is the first that its run wrote, leaving aside the
# work of an update_state.
_AFTER = """
SELECT c.id FROM stepstore._checkpoint c
WHERE c.session = (SELECT id FROM stepstore._scope WHERE digest = :session) AND c.ns = :ns
    AND (c.id = :id OR (:advanced AND c.parent_id = :id AND NOT EXISTS (
        SELECT FROM stepstore._attempt WHERE session = c.session AND kind = 'update'
            AND CAST(checkpoint_id AS text) = c.id)))
ORDER BY c.id = :id, c.run IS DISTINCT FROM :run, c.id LIMIT 1
"""


async def _checkpoint_after(sink: Sink, step: Step) -> str | None:
    """For a superstep that did not end, that is the checkpoint which it started from."""
    row = await sink.blobs.database.one(
        _AFTER,
        {
            "session": name_digest(step.namespace, step.session_id),
            "ns": step.checkpoint_ns,
            "id": step.checkpoint_id or "",
            "advanced": step.kind != "update" and step.status in ("completed", "reported"),
            "run": step.inherited_from_run_id or step.run_id,
        },
    )
    return str(row["id"]) if row else None


async def config_after(sink: Sink, step: Step) -> dict[str, Any]:
    if checkpoint_id := await _checkpoint_after(sink, step):
        place = {"thread_id": step.session_id, "checkpoint_ns": step.checkpoint_ns}
        return {"configurable": {**place, "checkpoint_id": checkpoint_id}}
    raise NotFoundError(
        f"Step {step.number} has no checkpoint. Compile the graph with stepstore.WorkflowSaver() "
        "or store.checkpointer(), and keep its checkpoints when pruning."
    )


async def state_after(sink: Sink, step: Step) -> dict[str, Any] | None:
    """Channels as they are stored. A DeltaChannel needs its reducer, so only a graph shows it."""
    if checkpoint_id := await _checkpoint_after(sink, step):
        query = Query(step.session_id, step.checkpoint_ns, checkpoint_id, limit=1)
        for saved in await ThreadReader(sink.blobs).page(step.namespace, query):
            hidden = ("branch:", "join:", "__pregel", "__start__")
            return {
                name: typed_value(value)
                for name, value in saved.values.items()
                if not name.startswith(hidden)
            }
    return None
