"""Delta storage, step history and checkpoints for LangGraph agents on Temporal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepstore.checkpoints.once import StepCache, once
    from stepstore.checkpoints.workflow_saver import WorkflowSaver
    from stepstore.errors import StepstoreError
    from stepstore.store import Stepstore

__all__ = ["StepCache", "Stepstore", "StepstoreError", "WorkflowSaver", "once"]

# Loaded on first use, so that `stepstore --help` is quick and offload needs no LangGraph.
_MODULES = {
    "StepCache": "stepstore.checkpoints.once",
    "Stepstore": "stepstore.store",
    "StepstoreError": "stepstore.errors",
    "WorkflowSaver": "stepstore.checkpoints.workflow_saver",
    "once": "stepstore.checkpoints.once",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'stepstore' has no attribute {name!r}")
    from temporalio import workflow

    # Workflow code must get the worker's copy of a module, not one private to its sandbox.
    with workflow.unsafe.imports_passed_through():
        return getattr(__import__(_MODULES[name], fromlist=[name]), name)
