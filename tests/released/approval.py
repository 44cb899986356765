"""The agent that sample stores leave waiting for approval, from release 0.2 on."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware

from tests.graphs.patterns.agents import add, uses

THREADS = ("remote", "plain")
QUESTION = "".join(f'Line {number} says "add".\n' for number in range(300))


def agent(checkpointer=None):
    model = uses(("add", {"a": 1, "b": 2}))
    middleware = [HumanInTheLoopMiddleware({"add": True})]
    return create_agent(model, [add], middleware=middleware, checkpointer=checkpointer)
