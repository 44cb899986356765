"""Tools, and the agents that LangChain builds."""

from dataclasses import dataclass
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    TodoListMiddleware,
    dynamic_prompt,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from tests.graphs.patterns.parts import Model, calling, chain
from tests.graphs.probe import count, pattern, runs

HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@dataclass
class Customer:
    name: str


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    count("add")
    return a + b


def uses(*calls):
    """A model that calls tools, and then says what they answered."""

    def answer(messages):
        if isinstance(messages[-1], ToolMessage):
            return f"it says {messages[-1].content}"
        return calling(*calls)

    return Model(answer=answer)


@pattern
def tool_node():
    @tool
    def remember(
        state: Annotated[dict, InjectedState], call: Annotated[str, InjectedToolCallId]
    ) -> Command:
        """Count the messages."""
        return Command(
            update={"messages": [ToolMessage(len(state["messages"]), tool_call_id=call)]}
        )

    model = uses(("add", {"a": 1, "b": 2}), ("add", {"a": "x"}), ("remember", {}))
    builder = chain(
        MessagesState, model=lambda state: {"messages": model.invoke(state["messages"])}
    )
    builder.add_node("tools", ToolNode([add, remember])).add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition), runs(HELLO)


@pattern
def agent_that_streams():
    agent = create_agent(uses(("add", {"a": 1, "b": 2})), [add], system_prompt="Be brief.")
    return agent, runs(HELLO, HELLO, modes=["messages", "tools"], parallel=True)


@pattern
def agent_with_approval():
    middleware = [HumanInTheLoopMiddleware({"add": True}), TodoListMiddleware()]
    agent = create_agent(uses(("add", {"a": 1, "b": 2})), [add], middleware=middleware)
    edit = {"type": "edit", "edited_action": {"name": "add", "args": {"a": 5, "b": 5}}}
    answers = [Command(resume={"decisions": [each]}) for each in (edit, {"type": "reject"})]
    return agent, runs(HELLO, answers[0], HELLO, answers[1])


@pattern
def agent_with_a_call_limit():
    model = Model(answer=lambda messages: calling(("add", {"a": len(messages), "b": 1})))
    limit = ModelCallLimitMiddleware(run_limit=2, thread_limit=3, exit_behavior="end")
    return create_agent(model, [add], middleware=[limit]), runs(HELLO, HELLO)


@pattern
def agent_with_tool_runtime():
    class State(AgentState):
        visits: int

    @tool
    def visit(runtime: ToolRuntime[Customer]) -> Command:
        """Note a visit."""
        runtime.stream_writer(runtime.context.name)
        runtime.store.put((runtime.config["configurable"]["thread_id"],), "seen", {})
        note = ToolMessage(str(len(runtime.state["messages"])), tool_call_id=runtime.tool_call_id)
        return Command(update={"visits": runtime.state.get("visits", 0) + 1, "messages": [note]})

    @dynamic_prompt
    def greeting(request):
        return f"Serve {request.runtime.context.name}."

    agent = create_agent(
        uses(("visit", {})),
        [visit],
        middleware=[greeting],
        state_schema=State,
        context_schema=Customer,
        store=InMemoryStore(),
    )
    return agent, runs(HELLO, HELLO, context=Customer("Ann"), modes=["custom"])


@pattern
def agent_as_a_tool_that_asks():
    @tool
    def confirm() -> str:
        """Ask the user."""
        return interrupt("sure?")

    helper = create_agent(uses(("confirm", {})), [confirm], name="helper")

    @tool
    def delegate(job: str) -> str:
        """Hand a job over."""
        return helper.invoke({"messages": [job]})["messages"][-1].content

    agent = create_agent(
        uses(("delegate", {"job": "x"}), ("add", {"a": 1, "b": 1})), [delegate, add]
    )
    return agent, runs(HELLO, Command(resume="yes"), modes=["messages"], parallel=True)
