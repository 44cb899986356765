"""Workflows that pause, only read, or pass a graph's result on."""

from dataclasses import dataclass, field
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

with workflow.unsafe.imports_passed_through():
    from temporalio.langgraph import graph

    from tests.support.agents import Agent, Job, config_for, saver_for

UNCACHED = {"max_cached_workflows": 0}
"""Turns the workflow cache off. A cached open workflow would be torn down in a later test."""


async def wait_for_ever():
    workflow.upsert_memo({"waiting": True})
    await workflow.wait_condition(lambda: False)


async def is_waiting(run):
    return await (await run.describe()).memo_value("waiting", False)


@workflow.defn
class Patient:
    """Runs the graph, and then waits for an answer that never comes."""

    @workflow.run
    async def run(self, job: Job) -> None:
        app = graph("agent").compile(checkpointer=saver_for(job))
        await app.ainvoke(job.input, config_for(job))
        await wait_for_ever()


@dataclass
class Errand:
    loads: list[str] = field(default_factory=list)
    job: Job | None = None
    """Run in this workflow."""
    children: dict[str, dict] = field(default_factory=dict)
    """The errand of each child, by its workflow id. It is given what was gathered before it."""
    gathered: list = field(default_factory=list)
    then: str = "return"
    """Or "wait", "fail" or "continue"."""


@workflow.defn
class Courier:
    @workflow.run
    async def run(self, errand: Errand) -> Any:
        gathered = errand.gathered
        for thread in errand.loads:
            job = Job(None, thread, "workflow")
            app = graph("agent").compile(checkpointer=saver_for(job))
            gathered.append((await app.aget_state(config_for(job))).values)
        if errand.job:
            gathered.append(await Agent().run(errand.job))
        for name, child in errand.children.items():
            child = child | {"gathered": gathered}
            gathered = await workflow.execute_child_workflow("Courier", child, id=name)
        if errand.then == "continue":
            workflow.continue_as_new(Errand(gathered=gathered))
        if errand.then == "fail":
            raise ApplicationError("It failed.")
        if errand.then == "wait":
            await wait_for_ever()
        return gathered
