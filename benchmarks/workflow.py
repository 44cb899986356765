"""The workflow around the graph. It loads under stepledger's older SDK too."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    try:
        from temporalio.langgraph import LangGraphPlugin, graph
    except ImportError:
        from temporalio.contrib.langgraph import LangGraphPlugin, graph

    from benchmarks.graph import CONFIG, start, stock

__all__ = ["Agent", "Floor", "LangGraphPlugin", "Task"]


@dataclass
class Task:
    steps: int
    offset: int = 0
    thread: str | None = None
    """Keep checkpoints in this thread, with WorkflowSaver."""
    steps_a_run: int | None = None
    """Continue as new after this many."""
    stay_open: bool = False
    shape: str = "dicts"
    compiled: bool = False
    """Run it under `store.graphs`, and not under Temporal's plugin."""
    messages: Any = None
    preloaded: int = 0
    """Start with this many messages from the stock, and return only a count."""


@workflow.defn
class Agent:
    def __init__(self) -> None:
        self._done = False

    @workflow.run
    async def run(self, task: Task) -> dict:
        config = CONFIG | ({"configurable": {"thread_id": task.thread}} if task.thread else {})
        if task.compiled or task.thread:
            with workflow.unsafe.imports_passed_through():
                import stepstore
        if task.compiled:
            app = stepstore.graph("agent")
        else:
            saver = stepstore.WorkflowSaver(memory=True) if task.thread else None
            app = graph("agent").compile(checkpointer=saver)
        until = min(task.steps, len(task.messages or ()) + (task.steps_a_run or task.steps))
        messages = task.messages or stock[: task.preloaded]
        state = await app.ainvoke(start(task.shape, messages, until, task.offset), config)
        if until < task.steps:
            workflow.continue_as_new(replace(task, messages=state["messages"]))
        self._done = True
        await workflow.wait_condition(lambda: not task.stay_open)
        return {"count": len(state["messages"])} if task.preloaded else state

    @workflow.update
    async def finished(self) -> None:
        """Returns once the graph has ended, which a cold worker learns only by replaying it."""
        await workflow.wait_condition(lambda: self._done)


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn
class Floor:
    """The least that Temporal takes for as many steps."""

    @workflow.run
    async def run(self, steps: int) -> None:
        for _ in range(steps):
            await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(minutes=1))
