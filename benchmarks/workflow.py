"""The workflow around the graph. It loads under stepledger's older SDK too."""

from dataclasses import dataclass, field, replace

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    try:
        from temporalio.langgraph import LangGraphPlugin, graph
    except ImportError:
        from temporalio.contrib.langgraph import LangGraphPlugin, graph

    from benchmarks.graph import CONFIG

__all__ = ["Agent", "LangGraphPlugin", "Task"]


@dataclass
class Task:
    steps: int
    offset: int = 0
    thread: str | None = None
    """Keep checkpoints in this thread, with WorkflowSaver."""
    steps_a_run: int | None = None
    """Continue as new after this many."""
    stay_open: bool = False
    messages: list = field(default_factory=list)


@workflow.defn
class Agent:
    def __init__(self) -> None:
        self._done = False

    @workflow.run
    async def run(self, task: Task) -> dict:
        saver, config = None, dict(CONFIG)
        if task.thread:
            with workflow.unsafe.imports_passed_through():
                from stepstore import WorkflowSaver
            saver, config["configurable"] = WorkflowSaver(memory=True), {"thread_id": task.thread}
        until = min(task.steps, len(task.messages) + (task.steps_a_run or task.steps))
        given = {"messages": task.messages, "until": until, "offset": task.offset}
        state = await graph("agent").compile(checkpointer=saver).ainvoke(given, config)
        if until < task.steps:
            workflow.continue_as_new(replace(task, messages=state["messages"]))
        self._done = True
        await workflow.wait_condition(lambda: not task.stay_open)
        return state

    @workflow.update
    async def finished(self) -> None:
        """Returns once the graph has ended, which a cold worker learns only by replaying it."""
        await workflow.wait_condition(lambda: self._done)
