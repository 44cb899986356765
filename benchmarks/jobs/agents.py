"""A Temporal worker, and the client that gives it work."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import pairwise
from uuid import uuid4

from temporalio.api.enums.v1 import EventType, TimeoutType
from temporalio.client import Client, WorkflowHandle
from temporalio.worker import Worker

from benchmarks import contenders, graph, workloads
from benchmarks.jobs import protocol
from benchmarks.jobs.latency import delayed
from benchmarks.jobs.meter import Meter
from benchmarks.workflow import Agent, Floor, LangGraphPlugin, Task, nothing

_FAILED_TASKS = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT,
)


@dataclass
class Scenarios:
    client: Client
    name: str
    """Of the task queue, and of the workflow that several processes share."""
    steps: int
    shape: str
    compiled: bool
    saver: bool

    async def floor(self, agents: int = 1) -> None:
        start = partial(self.client.execute_workflow, Floor.run, self.steps, task_queue=self.name)
        await asyncio.gather(*(start(id=uuid4().hex) for _ in range(agents)))

    async def single(self, workflow_id: str | None = None, **options: object) -> None:
        await self._complete(Task(self.steps, **options), workflow_id)

    async def turns(self, first: int) -> None:
        """One workflow for each question and its answer, all on one thread."""
        for count in range(first + 2, self.steps + 1, 2):
            await self._complete(Task(count, thread="chat"))

    async def crowd(self, agents: int, waves: int = 1) -> dict:
        memory = []
        for _ in range(waves):
            tasks = [Task(self.steps, offset=agent * self.steps) for agent in range(agents)]
            await asyncio.gather(*map(self._complete, tasks))
            memory.append(protocol.memory())
        return {"memory": memory}

    async def loaded(self, size: int, agents: int = 1, waves: int = 1) -> dict:
        """Each agent starts with about `size` bytes of small messages, and adds its steps."""
        count, memory, failed = size // len(graph.script[0]["content"]), [], 0

        async def one() -> int:
            task = Task(count + self.steps, offset=-count, preloaded=count)
            handle = await self._start(task, None)
            if (await handle.result())["count"] != task.steps:
                raise SystemExit("The run returned the wrong state.")
            kinds = [event.event_type async for event in handle.fetch_history_events()]
            return sum(kind in _FAILED_TASKS for kind in kinds)

        graph.stock += workloads.messages("notes", count, None)
        began = time.perf_counter()
        for _ in range(waves):
            failed += sum(await asyncio.gather(*(one() for _ in range(agents))))
            memory.append(protocol.memory())
        rate = waves * agents * self.steps / (time.perf_counter() - began)
        return {"rate": rate, "memory": memory, "failed_tasks": failed}

    async def serve(self) -> None:
        await protocol.told_to_stop()

    async def repeat(self) -> dict:
        stop = asyncio.create_task(protocol.told_to_stop())
        while not stop.done():
            await self.single()
        return {"longest_gap": max(b - a for a, b in pairwise(graph.step_times))}

    async def first_half(self) -> None:
        await self._start(Task(self.steps), self.name)
        while len(graph.step_times) < self.steps // 2:
            await asyncio.sleep(0.005)

    async def second_half(self) -> None:
        state = await self.client.get_workflow_handle(self.name).result()
        _check(state, Task(self.steps))

    async def leave_open(self, task_seconds: int = 10) -> None:
        task, timeout = Task(self.steps, stay_open=True), timedelta(seconds=task_seconds)
        handle = await self._start(task, self.name, task_timeout=timeout)
        await handle.execute_update(Agent.finished)

    async def replay(self) -> dict:
        handle = self.client.get_workflow_handle(self.name)
        began = time.perf_counter()
        await handle.execute_update(Agent.finished)
        seconds = time.perf_counter() - began
        timeouts = [
            event.workflow_task_timed_out_event_attributes.timeout_type
            async for event in handle.fetch_history_events()
        ].count(TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE)
        return {"seconds": seconds, "timeouts": timeouts}

    async def _start(self, task: Task, workflow_id: str | None, **options) -> WorkflowHandle:
        workflow_id = workflow_id or uuid4().hex
        thread = task.thread or (f"thread-{workflow_id}" if self.saver else None)
        task = replace(task, thread=thread, shape=self.shape, compiled=self.compiled)
        return await self.client.start_workflow(
            Agent.run, task, id=workflow_id, task_queue=self.name, **options
        )

    async def _complete(self, task: Task, workflow_id: str | None = None) -> None:
        _check(await (await self._start(task, workflow_id)).result(), task)


def _check(state: dict, task: Task) -> None:
    rest = graph.script[task.offset + 1 : task.offset + task.steps]
    if graph.texts(state) != graph.texts({"messages": [graph.script[0], *rest]}):
        raise SystemExit("The run returned the wrong state.")


async def main(
    contender: str,
    url: str,
    name: str,
    data: str | None,
    workload: str,
    steps: int,
    scenario: str = "single",
    namespace: str = "default",
    shape: str = "dicts",
    saver: bool = False,
    activity_per: str = "node",
    latency: float = 0,
    metered: bool = False,
    store_options: dict | None = None,
    **options: object,
) -> dict:
    graph.script += workloads.messages(workload, steps * options.get("agents", 1), data)
    compiled = contender == "stepstore-graphs"
    langgraph = LangGraphPlugin(
        graphs={"agent": graph.build("dicts" if compiled else shape)},
        default_activity_options={"start_to_close_timeout": timedelta(seconds=60)},
    )
    async with AsyncExitStack() as cleanup:
        if latency:
            url = await cleanup.enter_async_context(delayed(url, latency))
        client, store = await contenders.connect(
            *(cleanup, contender, url, name, langgraph, store_options or {}),
            namespace=namespace,
        )
        meter = Meter(store) if metered else None
        plugin = langgraph
        if compiled:
            plugin = store.graphs({"agent": graph.build(shape)}, activity_per=activity_per)
        scenarios = Scenarios(client, name, steps, shape, compiled, saver or compiled)
        async with Worker(
            client,
            task_queue=name,
            workflows=[Agent, Floor],
            activities=[nothing],
            plugins=[plugin],
        ):
            protocol.ready()
            began = time.perf_counter()
            figures = await getattr(scenarios, scenario)(**options)
            seconds = time.perf_counter() - began
    measured = {"seconds": seconds, "nodes_run": len(graph.step_times)}
    return measured | (figures or {}) | (meter.figures() if meter else {})


if __name__ == "__main__":
    protocol.serve(main)
