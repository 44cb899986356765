"""What the viewer's tests record."""

from datetime import timedelta

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from tests.support.agents import State, chain

SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"
HUGE = 50_000_000


async def assistant(state):
    call = {"id": "call-1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    usage = {"input_tokens": 1200, "output_tokens": 340}
    asking = {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}
    answer = {"type": "tool", "name": "weather", "tool_call_id": "call-1", "content": SCRIPT}
    return {"messages": [asking | {"usage": usage, "model": "small"}, answer]}


async def approve(state):
    return {"salt": interrupt("Send the forecast?")}


async def send(state):
    raise ApplicationError(f"The mail server said {SCRIPT}")


def troubled_graph():
    """Calls a tool, waits for an approval, and then fails twice."""
    retries = RetryPolicy(initial_interval=timedelta(milliseconds=20), maximum_attempts=2)
    return chain(assistant, approve, send, retry_policy=retries)


async def hoard(state):
    return {"salt": "x" * HUGE, "messages": list(range(50_000))}


async def note(state):
    return {"steps": 1}


async def record_plainly(store, session, node=note, graph="notes"):
    """Run a one-node graph outside Temporal."""
    builder = StateGraph(State).add_node(node.__name__, node).add_edge(START, node.__name__)
    app = builder.compile(checkpointer=store.checkpointer(graph=graph))
    await app.ainvoke({"messages": []}, {"configurable": {"thread_id": session}})
