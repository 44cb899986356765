"""Payload storage, step history and checkpoints for LangGraph agents on Temporal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepstore.checkpoints.once import StepCache, once
    from stepstore.checkpoints.saver import Checkpointer
    from stepstore.checkpoints.workflow_saver import WorkflowSaver
    from stepstore.conversations.records import Message, ToolCall
    from stepstore.doctor import Check
    from stepstore.errors import StepstoreError
    from stepstore.graph_runs.records import GraphRun, GraphRunStatus
    from stepstore.graphs.client.remote import RemoteGraph
    from stepstore.graphs.client.run_stream import RunStream
    from stepstore.graphs.workflow.in_workflow import WorkflowGraph, graph
    from stepstore.history.reads import History
    from stepstore.history.records import Attempt, Changes, Fork, Input, Run, Session, Stats, Step
    from stepstore.history_sink.reconciler import ReconcileReport
    from stepstore.imports.backfill import BackfillReport
    from stepstore.imports.report import ImportReport
    from stepstore.memories.store import Memories
    from stepstore.retention.erase import ErasePlan
    from stepstore.retention.gc import Amount, GcPlan
    from stepstore.retention.namespaces import NamespaceInfo
    from stepstore.retention.prune import PrunePlan
    from stepstore.retention.rekey import RekeyReport
    from stepstore.retention.verify import VerifyReport
    from stepstore.sessions.records import Hold, RunStatus, SessionStatus, StepKind, StepStatus
    from stepstore.store import Stepstore

__all__ = [
    "Amount",
    "Attempt",
    "BackfillReport",
    "Changes",
    "Check",
    "Checkpointer",
    "ErasePlan",
    "Fork",
    "GcPlan",
    "GraphRun",
    "GraphRunStatus",
    "History",
    "Hold",
    "ImportReport",
    "Input",
    "Memories",
    "Message",
    "NamespaceInfo",
    "PrunePlan",
    "ReconcileReport",
    "RekeyReport",
    "RemoteGraph",
    "Run",
    "RunStatus",
    "RunStream",
    "Session",
    "SessionStatus",
    "Stats",
    "Step",
    "StepCache",
    "StepKind",
    "StepStatus",
    "Stepstore",
    "StepstoreError",
    "ToolCall",
    "VerifyReport",
    "WorkflowGraph",
    "WorkflowSaver",
    "graph",
    "once",
]

# Loaded on first use, so that `stepstore --help` is quick and offload needs no LangGraph.
_EXPORTS = {
    "imports.backfill": ["BackfillReport"],
    "imports.report": ["ImportReport"],
    "checkpoints.once": ["StepCache", "once"],
    "checkpoints.saver": ["Checkpointer"],
    "checkpoints.workflow_saver": ["WorkflowSaver"],
    "doctor": ["Check"],
    "errors": ["StepstoreError"],
    "graph_runs.records": ["GraphRun", "GraphRunStatus"],
    "graphs.workflow.in_workflow": ["WorkflowGraph", "graph"],
    "graphs.client.remote": ["RemoteGraph"],
    "graphs.client.run_stream": ["RunStream"],
    "conversations.records": ["Message", "ToolCall"],
    "history.reads": ["History"],
    "history_sink.reconciler": ["ReconcileReport"],
    "history.records": [
        "Attempt",
        "Changes",
        "Fork",
        "Input",
        "Run",
        "Session",
        "Stats",
        "Step",
    ],
    "memories.store": ["Memories"],
    "retention.erase": ["ErasePlan"],
    "retention.gc": ["Amount", "GcPlan"],
    "retention.namespaces": ["NamespaceInfo"],
    "retention.prune": ["PrunePlan"],
    "retention.rekey": ["RekeyReport"],
    "retention.verify": ["VerifyReport"],
    "sessions.records": ["Hold", "RunStatus", "SessionStatus", "StepKind", "StepStatus"],
    "store": ["Stepstore"],
}
_MODULES = {name: f"stepstore.{module}" for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'stepstore' has no attribute {name!r}")
    from temporalio import workflow

    # Workflow code must get the worker's copy of a module, not one private to its sandbox.
    with workflow.unsafe.imports_passed_through():
        return getattr(__import__(_MODULES[name], fromlist=[name]), name)
