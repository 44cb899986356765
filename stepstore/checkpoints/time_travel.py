"""Reads the checkpoints before and after a step, without the graph that wrote them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepstore.checkpoints import repository
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Query, Saved
from stepstore.database import Database
from stepstore.errors import NeedsGraphError, NotFoundError
from stepstore.history.records import Step
from stepstore.upstream.channels import SENDS, START, is_state
from stepstore.values import sends
from stepstore.values.plain import Typed, typed_value


class Unreduced(dict[str, Any]):
    """A DeltaChannel between its snapshots: the last `snapshot`, if any, and the `updates` since.

    Only the graph's reducer could make one value of those.
    """


async def config_after(database: Database, step: Step) -> dict[str, Any]:
    if checkpoint_id := await repository.checkpoint_after(database, step):
        place = {"thread_id": step.session_id, "checkpoint_ns": step.checkpoint_ns}
        return {"configurable": {**place, "checkpoint_id": checkpoint_id}}
    raise NotFoundError(
        f"Step {step.number} has no checkpoint. Compile the graph with stepstore.WorkflowSaver() "
        "or store.checkpointer(), and keep its checkpoints when pruning."
    )


async def state_after(
    database: Database, reader: ThreadReader, step: Step, *, unreduced: bool
) -> dict[str, Any] | None:
    """Unless `unreduced` channels are welcome, it raises where there is one."""
    saved = await _read(reader, step, await repository.checkpoint_after(database, step))
    if saved and not unreduced and (missing := _between_snapshots(saved)):
        raise NeedsGraphError(
            f"After step {step.number}, only the graph's reducer can rebuild the DeltaChannel "
            f"{', '.join(map(repr, missing))}. Use graph.aget_state(await store.config_at(step))."
        )
    return await _state(reader, step, saved) if saved else None


async def given_to(reader: ThreadReader, step: Step) -> Any:
    """The argument of the Send that started a step, or else the state that it started from.

    None for an `update_state` and a task of the Functional API, whose arguments are not stored.
    """
    saved = None if step.kind == "update" else await _read(reader, step, step.checkpoint_id)
    if saved is None:
        return None
    if step.task_path:
        sent = saved.values.get(SENDS) or ("null", b"")
        is_packed = sent[0] == sends.LIST
        packets = sends.load_list(sent[1], typed_value) if is_packed else typed_value(sent)
        match (packets or [])[int(step.task_path.partition(".")[0]) :]:
            case [[step.node, argument, *_], *_] if "." not in step.task_path:
                return argument
        return None
    # Only an entrypoint runs from the checkpoint that holds the graph's input.
    if START in saved.values:
        return typed_value(saved.values[START])
    return await _state(reader, step, saved)


async def _read(reader: ThreadReader, step: Step, checkpoint_id: str | None) -> Saved | None:
    query = Query(step.session_id, step.checkpoint_ns, checkpoint_id, limit=1)
    return next(iter(await reader.page(step.namespace, query)), None) if checkpoint_id else None


async def unreduced_in(reader: ThreadReader, namespace: str, saved: Saved) -> dict[str, Unreduced]:
    if not (missing := _between_snapshots(saved)):
        return {}
    query = replace(Query.at(saved.address), with_ancestors=True)
    ancestors = (await reader.page(namespace, query))[1:]
    return {name: _unreduced(name, ancestors) for name in missing}


async def _state(reader: ThreadReader, step: Step, saved: Saved) -> dict[str, Any]:
    state: dict[str, Any] = {**await unreduced_in(reader, step.namespace, saved)}
    names = (name for name in saved.values if is_state(name))
    return state | {name: typed_value(saved.values[name]) for name in names}


def _between_snapshots(saved: Saved) -> list[str]:
    """The DeltaChannels that have been written to, and have no value in this checkpoint."""
    counters = typed_value(saved.metadata).get("counters_since_delta_snapshot") or {}
    written = typed_value(saved.head)["channel_versions"]
    return sorted(name for name in counters if name in written and name not in saved.values)


def _unreduced(channel: str, ancestors: Sequence[Saved]) -> Unreduced:
    """`ancestors` come newest first."""
    snapshot: dict[str, Any] = {}
    updates: list[Any] = []
    for saved in ancestors:
        # LangGraph applies writes in the order of their tasks' paths. A task's first ones stand.
        by_task: dict[tuple[str, str], list[Typed]] = {}
        for task_id, path, writes in saved.writes:
            if values := [value for name, value in writes if name == channel]:
                by_task.setdefault((path, task_id), values)
        updates[:0] = [typed_value(value) for task in sorted(by_task) for value in by_task[task]]
        if channel in saved.values:
            snapshot["snapshot"] = typed_value(saved.values[channel])
            break
    return Unreduced(snapshot, updates=updates)
