"""What nodes receive, and what state may hold."""

import operator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, NotRequired, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.channels import EphemeralValue, Topic, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.config import get_store
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.managed import IsLastStep, RemainingSteps
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Overwrite, Send, StateUpdate, interrupt
from pydantic import BaseModel, Field

from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.probe import count, pattern, runs


class Color(Enum):
    RED = "red"


class Line(BaseModel):
    sku: str
    price: Decimal


class Order(BaseModel):
    lines: Annotated[list[Line], operator.add] = []
    total: Decimal = Decimal(0)
    count: int = Field(default=0, ge=0)


@dataclass
class Basket:
    items: list = field(default_factory=list)
    note: str = ""


@dataclass
class Who:
    user: str
    since: date = date(2020, 1, 1)


@pattern
def messages_are_objects():
    def reply(state):
        last = state["messages"][-1]
        return {"messages": [AIMessage(f"{isinstance(last, HumanMessage)} {last.content}")]}

    turns = [{"messages": [("user", "hi")]}, {"messages": [{"role": "user", "content": "x" * 900}]}]
    return chain(MessagesState, reply=reply), runs(*turns, {"messages": "third"})


@pattern
def remove_and_replace_messages():
    def edit(state):
        first, *_, last = state["messages"]
        return {"messages": [RemoveMessage(first.id), AIMessage("edited", id=last.id)]}

    def reset(state):
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), state["messages"][-1]]}

    graph = chain(MessagesState, add=lambda _: {"messages": ["a", "b"]}, edit=edit, reset=reset)
    return graph, runs({"messages": ["one"]}, {"messages": ["two"]})


@pattern
def unusual_values():
    class State(TypedDict):
        values: dict
        seen: str

    values = {
        1: Decimal("1.10"),
        (2, 3): {date(2024, 2, 29), date(2025, 1, 1)},
        "when": datetime(2024, 3, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin")),
        "rest": [b"\x00\xff", timedelta(days=1), UUID(int=7).int, Color.RED, (1, (2,)), None],
        "document": Document("text " * 300, metadata={"page": 1}),
    }

    def look(state):
        return {"seen": str(state["values"] == values) + str(state["values"]["when"].tzinfo)}

    async def script(probe):
        probe.compares_history = False  # LangGraph's own checkpoints lose tuples and zones.
        await probe.run({})

    put, drop = (lambda _: {"values": values}), (lambda _: {"values": {}})
    return chain(State, put=put, look=look, drop=drop), script


@pattern
def decimals_dates_sets_and_bytes():
    class State(TypedDict):
        amount: Annotated[Decimal, operator.add]
        tags: Annotated[set, operator.or_]
        day: date
        data: bytes
        by_number: dict

    def step(state):
        return {
            "amount": state["amount"] / 3,
            "tags": {len(state["tags"])},
            "day": state["day"] + timedelta(1),
            "data": state["data"] * 400,
            "by_number": {key + 1: value for key, value in state["by_number"].items()},
        }

    given = {"amount": Decimal(1), "tags": {9}, "day": date(2024, 2, 28), "data": b"\0\xff"}
    return chain(State, a=step), runs(given | {"by_number": {1: "a"}}, {"data": b""})


@pattern
def pydantic_state():
    def add(order: Order):
        return {"lines": [Line(sku="b", price="0.10")], "count": order.count + 1}

    def total(order: Order):
        return {"total": sum(line.price for line in order.lines)}

    given = Order(lines=[Line(sku="a", price="1.05")])
    return chain(Order, add=add, total=total), runs(given, {"count": 5})


@pattern
def pydantic_state_that_is_invalid():
    return chain(Order, spoil=lambda _: {"count": -1}, read=lambda _: {}), runs({"count": 1})


@pattern
def dataclass_state():
    def fill(basket: Basket):
        return Basket([*basket.items, "pear"], type(basket).__name__)

    return chain(Basket, a=fill, b=fill), runs({"items": ["apple"]})


@pattern
def input_output_and_private_schemas():
    class Question(TypedDict):
        question: str

    class Answer(TypedDict):
        answer: str

    class Whole(Question, Answer):
        pass

    class Private(TypedDict):
        draft: str

    def think(state: Question):
        return {"draft": f"{sorted(state)}"}

    def answer(state: Private):
        return {"answer": f"{state}"}

    async def script(probe):
        await probe.run({"question": "why", "answer": "ignored"})
        await probe.invoke({"question": "how"})
        await probe.invoke({"question": "what"}, output_keys="question")

    options = {"input_schema": Question, "output_schema": Answer}
    return chain(Whole, options=options, think=think, answer=answer), script


@pattern
def a_list_as_the_whole_state():
    graph = chain(Annotated[list, add_messages], a=lambda seen: [AIMessage(str(len(seen)))])
    return graph, runs([("user", "hi")], "again")


@pattern
def config_keys_metadata_and_tags():
    class Client:
        name = "bound on the worker"

    def look(state, config: RunnableConfig):
        own, metadata = config["configurable"], config["metadata"]
        seen = own["model"], own["limits"], own["client"].name, own["thread_id"], config["tags"][0]
        return {"log": [[*seen], metadata["user"], metadata["team"], config["recursion_limit"]]}

    graph = chain(look=(look, {"metadata": {"team": "a", "priority": "high"}})).compile()
    config = {
        "configurable": {"model": "small", "limits": {1: Decimal(2)}},
        "metadata": {"user": "u1"},
        "tags": ["mine"],
        "recursion_limit": 9,
    }
    return graph.with_config(configurable={"client": Client()}), runs(EMPTY, config=config)


@pattern
def context_and_execution_info():
    def look(state, runtime: Runtime[Who]):
        info = runtime.execution_info
        return {"log": [runtime.context, info.thread_id, info.node_attempt, info.checkpoint_ns]}

    async def script(probe):
        await probe.run(EMPTY, context=Who("ann"))
        await probe.run(EMPTY, context={"user": "bob"})

    return chain(options={"context_schema": Who}, look=look), script


@pattern
def an_empty_context():
    def look(state, runtime: Runtime):
        return {"log": [runtime.context]}

    return chain(look=look), runs(EMPTY, context={})


@pattern
def long_term_store():
    def save(state, config: RunnableConfig, store: BaseStore):
        store.put((config["configurable"]["thread_id"],), str(count("save")), {"on": date.min})

    async def recall(state, config: RunnableConfig):
        found = await get_store().asearch((config["configurable"]["thread_id"],))
        return {"log": sorted(item.key for item in found)}

    return chain(save=save, recall=recall).compile(store=InMemoryStore()), runs(EMPTY, EMPTY)


@pattern
def methods_lambdas_closures_and_runnables():
    class Greeter:
        def __init__(self, word):
            self.word = word

        def greet(self, state):
            return {"log": [self.word]}

        async def __call__(self, state):
            return {"log": [self.word.upper()]}

    piped = RunnableLambda(lambda state: len(state["log"])) | (lambda n: {"log": [n]})
    nodes = {"a": Greeter("hello").greet, "b": Greeter("bye").greet, "c": Greeter("hey")}
    return chain(**nodes, d=says("closure"), e=piped, f=lambda state: None), runs(EMPTY)


@pattern
def overwrite():
    graph = chain(a=says("a"), b=lambda _: {"log": Overwrite(["only"])}, c=says("c"))
    return graph, runs({"log": ["in"]})


@pattern
def delta_channel():
    def extend(state, writes):
        return [*state, *(item for write in writes for item in write)]

    class State(TypedDict):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]

    def grow(state):
        return {"log": [f"{len(state['log'])}" * 600]}

    def ask(state):
        return {"log": [interrupt(len(state["log"]))]}

    async def script(probe):
        await runs({"log": ["in"]}, Command(resume="yes"), {"log": ["more"]})(probe)
        await probe.update({"log": ["edit"]}, as_node="ask")
        await probe.run(None)
        await probe.state()

    return chain(State, a=grow, b=grow, ask=ask, c=grow), script


@pattern
def bulk_update():
    async def script(probe):
        await runs({"log": ["in"]})(probe)
        edits = [StateUpdate({"log": [f"by {node}"]}, node) for node in ("a", "b", "ask")]
        await probe.app.abulk_update_state(probe.config, [edits[:2], edits[2:]])
        await probe.history()
        await probe.run(None)

    return delta_channel()[0], script


@pattern
def untracked_ephemeral_and_topic_channels():
    class State(Log):
        calls: NotRequired[Annotated[int, UntrackedValue]]
        big: NotRequired[Annotated[str, UntrackedValue]]
        flash: Annotated[str, EphemeralValue]
        news: Annotated[list, Topic(str, accumulate=True)]

    def step(state):
        seen = [
            state.get("calls"),
            len(state.get("big", "")),
            state.get("flash"),
            state.get("news"),
        ]
        own = {} if state.get("flash") else {"flash": "now"}
        calls = state.get("calls", 0) + 1
        return {"log": [seen], "calls": calls, "big": "x" * 2000, "news": "n", **own}

    return chain(State, a=step, b=step, c=step), runs(EMPTY, EMPTY)


@pattern
def untracked_values_in_sends_and_beside_a_subgraph():
    class State(Log):
        token: Annotated[str, UntrackedValue]

    def reads(state):
        return {"log": [state.get("token")]}

    longer = chain(a=says("a"), b=says("b")).compile()
    builder = side_by_side(State, signs_in=lambda state: {"token": "secret"}, longer=longer)
    builder.add_node("sends", reads).add_edge(["signs_in", "longer"], "sends").add_node(reads)
    builder.add_conditional_edges("sends", lambda state: [Send("reads", state)])

    async def script(probe):
        await probe.invoke(EMPTY)

    return builder, script


@pattern
def remaining_steps():
    class State(Log):
        remaining: RemainingSteps
        last: IsLastStep

    builder = chain(State, a=lambda state: {"log": [[state["remaining"], state["last"]]]})
    builder.add_conditional_edges("a", lambda state: "a" if state["remaining"] > 2 else END)
    return builder, runs(EMPTY, config={"recursion_limit": 5})


@pattern
def state_changed_in_place():
    class State(TypedDict):
        items: list
        profile: dict
        seen: str

    def returned(state):
        state["items"].append("returned")
        return state

    def kept_quiet(state):
        state["items"].append("x" * 1000)
        state["profile"]["tags"].append("quiet")

    def look(state):
        return {"seen": f"{len(state['items'])} {state['profile']}"}

    async def script(probe):
        await probe.invoke({"items": [], "profile": {"tags": []}}, durability="exit")

    return chain(State, returned=returned, kept_quiet=kept_quiet, look=look), script


@pattern
def changed_in_place_to_equal_values():
    class State(MessagesState):
        items: list
        seen: Annotated[list, operator.add]

    def look(state):
        return {"seen": [repr([state["items"], state["messages"][0].additional_kwargs])]}

    def convert(state):
        state["items"][0]["price"] = Decimal(10)
        state["messages"][0].additional_kwargs["flagged"] = False

    async def script(probe):
        first = HumanMessage("hi", additional_kwargs={"flagged": 0})
        await probe.invoke({"items": [{"price": 10}], "messages": [first]}, durability="sync")
        for _ in range(2):
            await probe.invoke({"seen": []}, durability="sync")

    return chain(State, before=look, convert=convert, after=look), script


@pattern
def a_last_node_that_only_changes_the_state_in_place():
    def redacts(state):
        state["messages"][-1].content += " redacted"

    async def script(probe):
        await probe.invoke({"messages": "hello"}, durability="sync")

    inner = chain(MessagesState, redacts=redacts).compile()
    return chain(MessagesState, inner=inner, redacts=redacts), script


@pattern
def reducer_that_works_in_place():
    class State(TypedDict):
        log: Annotated[list, operator.iadd]

    async def script(probe):
        await probe.invoke({"log": ["in"]}, durability="sync")

    return chain(State, a=says("a"), b=says("b")), script


@pattern
def reducers_that_work_in_place_before_parallel_routers():
    class State(TypedDict):
        found: Annotated[dict, operator.ior]
        log: Annotated[list, operator.iadd]

    def finds(name):
        return lambda state: {"found": {name: True}, "log": ["found"]}

    async def script(probe):
        await probe.invoke({"found": {"in": True}, "log": ["in"]}, durability="sync")

    builder = side_by_side(State, a=finds("a"), b=finds("b"), c=finds("c"))
    for name in "abc":
        builder.add_conditional_edges(name, lambda state: "last")
    return builder.add_node("last", lambda state: {"log": [len(state["found"])]}), script


@pattern
def a_reducer_that_draws_ids():
    def with_ids(held, added):
        return held + [{"id": str(uuid4()), "text": text} for text in added]

    class State(Log):
        notes: Annotated[list, with_ids]
        chosen: str

    def chooses(state):
        return {"chosen": state["notes"][-1]["id"]}

    def reads(state):
        return {"log": [note["text"] for note in state["notes"] if note["id"] == state["chosen"]]}

    return chain(State, chooses=chooses, reads=reads), runs({"notes": ["a", "b"]}, {"notes": ["c"]})


@pattern
def parallel_writes_to_a_plain_key():
    class State(TypedDict):
        value: int

    graph = side_by_side(State, a=lambda _: {"value": 1}, b=lambda _: {"value": 2})
    return graph, runs({"value": 0}, parallel=True)


@pattern
def bare_pregel():
    double = NodeBuilder().subscribe_only("a").do(lambda text: text * 2).write_to("b")
    join = NodeBuilder().subscribe_to("b").do(lambda read: f"<{read['b']}>").write_to("c")
    channels = {name: EphemeralValue(str) for name in "abc"}
    graph = Pregel(
        nodes={"double": double, "join": join},
        channels=channels,
        input_channels="a",
        output_channels=["b", "c"],
    )
    return graph, runs("x")


@pattern
def version_2_output():
    async def script(probe):
        await probe.run({"count": 1}, version="v2")
        await probe.invoke(Command(resume=2), version="v2")
        await probe.invoke({"count": 1}, version="v2")

    return chain(Order, ask=lambda order: {"count": interrupt("how many")}).compile(), script


@pattern
def a_node_in_the_workflow():
    here = {"metadata": {"execute_in": "workflow"}}

    async def later(state):
        return {"log": ["async"]}

    builder = chain(a=(says("sync"), here), b=says("activity"), c=(later, here))
    builder.add_conditional_edges("c", lambda state: "a" if len(state["log"]) < 4 else END)
    return builder, runs(EMPTY)


@pattern
def a_graph_with_no_nodes_to_run():
    builder = StateGraph(Log).add_node("a", says("a"))
    builder.add_conditional_edges(START, lambda state: END, ["a", END])
    return builder, runs({"log": [1]}, None)


@pattern
def configurable_keys_at_the_top_of_a_config():
    def reads(state, config: RunnableConfig):
        return {"log": [config["configurable"]["user"]]}

    async def script(probe):
        for user in ("ann", "bob"):
            config = {"thread_id": probe.thread, "user": user}
            probe.note("result", await probe.app.ainvoke(EMPTY, config))

    return chain(reads=reads), script


@pattern
def search_results_in_the_state():
    memories = InMemoryStore()
    memories.put(("users", "ann"), "drink", {"likes": "tea"})

    def recalls(state, store: BaseStore):
        return {"log": store.search(("users",))}

    def uses(state):
        (found,) = state["log"]
        return {"log": [type(found).__name__, found.namespace[-1], found.value, found.score]}

    async def script(probe):
        probe.note("result", (await probe.app.ainvoke(EMPTY, probe.config))["log"][1:])

    return chain(recalls=recalls, uses=uses).compile(store=memories), script
