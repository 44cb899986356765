"""Writes conversations of many shapes: `python -m tests.released.write_conversations VERSION`.

Run it with the code of that release, once, and never again for that version.
"""

import asyncio
import gzip
import json
import os
import sys
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from langgraph_swarm import create_handoff_tool, create_swarm

from stepstore import Stepstore
from stepstore.local import LocalStack
from tests.conversations import graphs
from tests.conversations.graphs import assistant, calling, model, thread, user
from tests.support.agents import chain, prose
from tests.support.codecs import ENCRYPTING
from tests.support.servers import Sql, isolate_environment


class History(TypedDict):
    history: list


async def remember(state):
    return {"history": [*state["history"], assistant("ok")]}


@tool
async def research(topic: str):
    """Asks a subagent."""
    agent = create_agent(model("Found"), name="finder")
    return (await agent.ainvoke({"messages": topic}))["messages"][-1].text


@task
async def reply(messages):
    return assistant("ok")


@entrypoint()
async def functional(messages, *, previous=None):
    return [*(previous or []), *messages, await reply(messages), await reply(messages)]


def conversations():
    """By thread: a graph, and its inputs."""
    yes = {"messages": [user("yes")]}
    inner = chain(graphs.say_pair, graphs.say_pair_again, state=graphs.Merged).compile()
    handoff = create_handoff_tool(agent_name="bob")
    agents = [
        create_agent(model(calling(handoff.name)), [handoff], name="alice"),
        create_agent(model("Done"), name="bob"),
    ]
    approval = HumanInTheLoopMiddleware({"research": True})
    edit = {"type": "edit", "edited_action": {"name": "research", "args": {"topic": "Bats"}}}
    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"q": "okapi"}}
    result = {"role": "tool", "tool_call_id": "c", "content": f"{prose(1, 20_000)} Lindqvist"}

    def asking(**options):
        return create_agent(model(calling("research", topic="Owls"), "Done"), [research], **options)

    return {
        **{name: (build().compile(), [yes, yes]) for name, (build, _) in graphs.CASES.items()},
        "nested": (
            StateGraph(graphs.Merged).add_node("inner", inner).add_edge(START, "inner").compile(),
            [yes, yes],
        ),
        "functional": (functional, [[user("yes")]] * 2),
        "swarm": (create_swarm(agents, default_active_agent="alice").compile(), [yes]),
        "subagent": (asking(), [yes]),
        "approval": (asking(middleware=[approval]), [yes, Command(resume={"decisions": [edit]})]),
        "edited": (
            inner,
            [{"messages": HumanMessage(text, id="1")} for text in ("Frist", "First")],
        ),
        "long": (inner, [{"messages": [assistant([search]), result]}]),
        "history": (chain(remember, state=History).compile(), [{"history": [user("yes")]}]),
        "exit": (inner, [yes, yes]),
    }


async def write(url, path):
    await Stepstore(url).migrate()
    read = {}
    for namespace, options in (("default", {}), ("hidden", {"data_converter": ENCRYPTING})):
        read[namespace] = {}
        async with Stepstore(url, **options) as store:
            for name, (graph, inputs) in conversations().items():
                app = graph.copy({"checkpointer": store.checkpointer(namespace=namespace)})
                for given in inputs:
                    await app.ainvoke(
                        deepcopy(given), thread(name), durability="exit" if name == "exit" else None
                    )
                messages = await store.history.messages(name, namespace=namespace)
                read[namespace][name] = [
                    (m.role, m.text, m.edited, m.step_number) for m in messages
                ]
    dump = Sql(url).dump().decode()
    path.write_bytes(gzip.compress(json.dumps({"dump": dump, "read": read}).encode()))


if __name__ == "__main__":
    isolate_environment()
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        with LocalStack(Path(home), usual_ports=False) as local:
            local.start_postgres()
            sample = Path(__file__).with_name(f"conversations-{sys.argv[1]}.json.gz")
            asyncio.run(write(local.database_url, sample))
