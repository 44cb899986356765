"""A workflow that takes one turn for each signal, and a node that never repeats itself."""

from uuid import uuid4

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from temporalio.langgraph import graph

    import stepstore
    from tests.support.agents import prose


async def improvise(state):
    return {"messages": [prose(uuid4().hex, 6000)]}


@workflow.defn
class Signalled:
    def __init__(self):
        self.orders, self.messages = [], []

    @workflow.signal
    def order(self, what: str) -> None:
        self.orders.append(what)

    @workflow.query
    def count(self) -> int:
        return len(self.messages)

    @workflow.run
    async def run(self, saved: bool) -> list:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver() if saved else None)
        config = {"configurable": {"thread_id": workflow.info().workflow_id}}
        while True:
            await workflow.wait_condition(lambda: bool(self.orders))
            if self.orders.pop(0) == "end":
                return self.messages
            given = {"messages": [] if saved else self.messages}
            self.messages = (await app.ainvoke(given, config))["messages"]
