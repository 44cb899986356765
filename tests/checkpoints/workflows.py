"""The workflows of these tests."""

import asyncio
from contextlib import aclosing
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command
    from temporalio.langgraph import cache, entrypoint, graph

    import stepstore
    from tests.checkpoints import scenarios


def thread(name, **more):
    return {"configurable": {"thread_id": name, **more}}


@workflow.defn
class Scenario:
    @workflow.run
    async def run(self, name: str, stored: bool) -> Any:
        saver = stepstore.WorkflowSaver() if stored else InMemorySaver()
        if name == "functional":
            app = entrypoint(name).copy({"checkpointer": saver})
        else:
            app = graph(name).compile(checkpointer=saver)
        config = thread(workflow.info().workflow_id)
        await scenarios.SCRIPTS[name](app, config)
        return {
            "history": await scenarios.history_of(app, config),
            "checkpoints": await scenarios.checkpoints_of(saver, config),
        }


@workflow.defn
class Turns:
    """Takes one turn in each run, and continues as new."""

    @workflow.run
    async def run(self, turns: list[str]) -> Any:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        state = await app.ainvoke({"log": turns[:1]}, thread("t"))
        if turns[1:]:
            workflow.continue_as_new(turns[1:])
        return state


@workflow.defn
class EveryKind:
    @workflow.run
    async def run(self) -> None:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver())
        await app.ainvoke({"log": []}, thread("first"))
        app = graph("agent", cache=cache()).compile(checkpointer=stepstore.WorkflowSaver())
        await app.ainvoke({"log": []}, thread("second"))
        await app.aupdate_state(thread("second"), {"log": ["edited"]}, as_node="count")


class _Asking:
    """Runs to an interrupt, and goes on when it is signalled."""

    answer = None
    asked = False

    @workflow.signal
    def reply(self, answer: str) -> None:
        self.answer = answer

    @workflow.query
    def waiting(self) -> bool:
        return self.asked

    async def ask(self, saver, input):
        app = graph("agent").compile(checkpointer=saver)
        await app.ainvoke(input, thread("t"))
        self.asked = True
        await workflow.wait_condition(lambda: self.answer is not None)
        return await app.ainvoke(Command(resume=self.answer), thread("t"))


@workflow.defn(name="Asking")
class AskingInMemory(_Asking):
    @workflow.run
    async def run(self, input: Any) -> Any:
        return await self.ask(InMemorySaver(), input)


@workflow.defn
class Asking(_Asking):
    @workflow.run
    async def run(self, input: Any) -> Any:
        return await self.ask(stepstore.WorkflowSaver(memory=True), input)


@workflow.defn(name="Asking")
class AskingOnTheWayOut(_Asking):
    @workflow.run
    async def run(self, input: Any) -> Any:
        left = workflow.patched("no-saver")
        saver = InMemorySaver() if left else stepstore.WorkflowSaver(memory=True)
        return await self.ask(saver, input)


outside: dict[str, Any] = {}
"""Objects that a test hands to `Misuse`, which runs unsandboxed."""


@workflow.defn(sandboxed=False)
class Misuse:
    @workflow.run
    async def run(self, what: str) -> str:
        try:
            if what == "make checkpointer":
                outside["store"].checkpointer()
            elif what == "use checkpointer":
                await outside["saver"].aget_tuple(thread("t"))
            elif what == "once":
                stepstore.once("key", int)
            elif what == "sync":
                stepstore.WorkflowSaver().get_tuple(thread("t"))
            elif what == "delete":
                await stepstore.WorkflowSaver().adelete_thread("t")
            else:
                app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver())
                await app.ainvoke(None, thread("t", checkpoint_id="missing"))
        except stepstore.StepstoreError as error:
            return str(error)
        return "no error"


@workflow.defn
class OneActivity:
    @workflow.run
    async def run(self, name: str) -> Any:
        return await workflow.execute_activity(
            name,
            start_to_close_timeout=timedelta(seconds=60),
            heartbeat_timeout=timedelta(seconds=2),
            retry_policy=RetryPolicy(initial_interval=timedelta(milliseconds=10)),
        )


@workflow.defn
class Configured:
    @workflow.run
    async def run(self, input: Any, config: dict) -> Any:
        return await graph("agent").compile().ainvoke(input, config)


@workflow.defn
class ManyThreads:
    """Runs several threads at once, with each durability."""

    @workflow.run
    async def run(self) -> Any:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver())

        async def converse(mode):
            await app.ainvoke({"log": [mode]}, thread(mode), durability=mode)
            return await app.ainvoke({"log": []}, thread(mode), durability=mode)

        return await asyncio.gather(*map(converse, ["sync", "async", "exit"]))


@workflow.defn
class LeavesEarly:
    @workflow.run
    async def run(self) -> None:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver())
        stream = app.astream({"log": []}, thread("t"), stream_mode="values")
        async with aclosing(stream):
            async for state in stream:
                if state["log"]:
                    break


@workflow.defn
class BreaksAtInterrupt:
    """Leaves its stream unclosed, as most code does."""

    @workflow.run
    async def run(self, durability: str, then: str) -> Any:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        config = thread(workflow.info().workflow_id)
        if then == "resume":
            return await app.ainvoke(Command(resume="yes"), config)
        async for update in app.astream({"log": []}, config, durability=durability):
            if "__interrupt__" in update:
                break
        if then == "continue":
            workflow.continue_as_new(args=[durability, "resume"])
        return None


@workflow.defn
class Chat:
    """Takes a turn at each signal that has a text, and ends after the third."""

    def __init__(self):
        self.said = []
        self.turns = 0

    @workflow.signal
    def say(self, text: str) -> None:
        self.said += [text] if text else []

    @workflow.query
    def turns_taken(self) -> int:
        return self.turns

    @workflow.run
    async def run(self) -> Any:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver())
        while self.turns < 3:
            await workflow.wait_condition(lambda: self.said)
            state = await app.ainvoke({"log": [self.said.pop()]}, thread("t"))
            self.turns += 1
        return state
