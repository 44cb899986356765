"""Reading states, where an app's code or its stored values are awkward."""

import datetime
import sys
from dataclasses import replace
from types import ModuleType
from typing import Annotated, Any, TypedDict

import httpx
import pytest
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Send, interrupt
from pydantic import BaseModel, field_serializer, field_validator

from stepstore.server import create_app, running_worker
from stepstore.server.loading import App
from tests.server.support import APP, auth_of_names, data_of, in_process, new_thread

HI = {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}
MISTYPED = {"messages": [{"role": "usr", "content": "typo"}]}


@pytest.fixture
def serving(store, client, monkeypatch):
    """Makes the API for one graph, named `steps`, and gives it with a worker to enter."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("SERVED_GREETING", "hello")

    def make(graph, auth=None):
        app = replace(App.load(APP / "with_auth.json"), graphs={"steps": graph}, auth=auth)
        return create_app(store, app, client=client), running_worker(store, app, client=client)

    return make


def side_by_side(state, **nodes):
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node, input_schema=state).add_edge(START, name)
    return builder.compile()


def answer(state):
    return {"messages": [AIMessage("ok")]}


def ask(state):
    interrupt("Go on?")


def join_in_place(left, right):
    left = list(left)
    for message in convert_to_messages(right):
        if left:
            left[0].content.append({"type": "text", "text": message.text})
            left[0].additional_kwargs.setdefault("joined", []).append(message.text)
        else:
            left.append(message)
    return left


def in_batches(reducer):
    return DeltaChannel(lambda left, batch: reducer(left, [m for each in batch for m in each]))


@pytest.mark.parametrize("reducer", [join_in_place, in_batches(join_in_place)], ids=["op", "delta"])
async def test_a_reducer_that_changes_a_message_changes_no_other_read(serving, reducer):
    def profile(state, config):
        return {"messages": [("user", f" I am {config['configurable']['user_id']}")]}

    class Joined(TypedDict):
        messages: Annotated[list, reducer]

    server, worker = serving(side_by_side(Joined, profile=profile, ask=ask))
    api = in_process(server)
    hi = {"messages": [HI["messages"][0] | {"id": "same"}]}
    async with worker:
        for name in ("ann", "bob"):
            thread, config = await new_thread(api), {"configurable": {"user_id": name}}
            await api.runs.wait(thread, "steps", input=hi, config=config)
            for read in (api.threads.get_state, api.threads.get, api.threads.get_state):
                (message,) = (await read(thread))["values"]["messages"]
                assert [each["text"] for each in message["content"]] == ["hi", f" I am {name}"]
                assert message["additional_kwargs"] == {"joined": [f" I am {name}"]}
            (message,) = (await api.threads.get_history(thread))[0]["values"]["messages"]
            assert len(message["content"]) == 1


async def test_a_validator_that_changes_a_message_changes_no_read(serving):
    class Marking(BaseModel):
        messages: Annotated[list, add_messages]

        @field_validator("messages")
        @classmethod
        def mark(cls, messages):
            messages[0].additional_kwargs.setdefault("marks", []).append(1)
            return messages

    server, worker = serving(side_by_side(Marking, ask=ask))
    thread = await new_thread(api := in_process(server))
    async with worker:
        await api.runs.wait(thread, "steps", input=HI)
    assert await api.threads.get_state(thread) == await api.threads.get_state(thread)


async def test_a_bad_input_hides_neither_its_own_thread_nor_others(serving):
    server, worker = serving(side_by_side(MessagesState, answer=answer))
    api = in_process(server)
    threads = [await new_thread(api) for _ in range(3)]
    async with worker:
        for thread in threads:
            await api.runs.wait(thread, "steps", input=HI)
        await api.runs.wait(threads[1], "steps", command={"update": MISTYPED}, raise_error=False)
        await api.runs.wait(threads[2], "steps", input=MISTYPED, raise_error=False)
    found = await api.threads.search()
    assert [len(each["values"]["messages"]) for each in found] == [2, 2, 2]
    for thread in threads:
        state, history = await api.threads.get_state(thread), await api.threads.get_history(thread)
        assert len(state["values"]["messages"]) == 2
        assert history[0]["values"] == state["values"]
        assert history[-2]["tasks"][0]["result"]["messages"][0]["content"] == "ok"


async def test_a_state_that_its_model_refuses_is_shown(serving):
    class Counted(BaseModel):
        n: int

    inner = side_by_side(Counted, count=lambda state: {"n": state.n + 1})
    server, worker = serving(side_by_side(Counted, inner=inner))
    thread = await new_thread(api := in_process(server))
    async with worker:
        await api.runs.wait(thread, "steps", input={"n": 1})
        await api.runs.wait(thread, "steps", input={"n": "bad"}, raise_error=False)
    history = await api.threads.get_history(thread)
    assert [each["values"].get("n") for each in history][-3:] == [2, 1, None]
    assert (await api.threads.get_state(thread))["values"] == history[0]["values"]
    assert (await api.threads.get(thread))["values"] == history[0]["values"]


async def test_a_state_that_cannot_be_built_names_the_cause_and_hides_no_other(serving):
    refused = set()

    def add(left, batch):
        if refused.intersection(batch):
            raise ValueError("Not any more.")
        return [*left, *batch]

    class Logged(TypedDict):
        log: Annotated[list, DeltaChannel(add)]

    server, worker = serving(side_by_side(Logged, nothing=lambda state: None))
    api = in_process(server)
    threads = {name: await new_thread(api) for name in "abc"}
    async with worker:
        for name, thread in threads.items():
            await api.runs.wait(thread, "steps", input={"log": name})
    refused.add("b")
    found = [each["values"] for each in await api.threads.search()]
    assert found == [{"log": ["c"]}, None, {"log": ["a"]}]
    for read in (api.threads.get_state, api.threads.get_history):
        with pytest.raises(httpx.HTTPStatusError, match="ValueError: Not any more") as raised:
            await read(threads["b"])
        assert raised.value.response.status_code == 422


async def test_a_class_that_only_the_worker_has_imported_is_read_as_data(serving, monkeypatch):
    module = ModuleType("imported_by_a_node")
    module.Report = type(
        "Report", (BaseModel,), {"__module__": module.__name__, "__annotations__": {"title": str}}
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class Reported(MessagesState):
        report: Any

    def write(state):
        report = module.Report(title="Q3")
        return {"report": report, "messages": [ToolMessage("", tool_call_id="1", artifact=report)]}

    builder = StateGraph(Reported).add_node(write).add_edge(START, "write")
    builder.add_node("check", lambda report: interrupt(report))
    builder.add_conditional_edges("write", lambda state: Send("check", state["report"]))
    server, worker = serving(builder.compile())
    thread = await new_thread(api := in_process(server))
    async with worker:
        run = await api.runs.create(thread, "steps", input=HI, stream_mode="messages")
        await api.runs.join(thread, run["run_id"])
    monkeypatch.delitem(sys.modules, module.__name__)
    module.Report.__module__ = "elsewhere"  # Or it would be found among the live classes.

    api, report = in_process(serving(builder.compile())[0]), {"title": "Q3"}
    state = await api.threads.get_state(thread)
    assert state["values"]["report"] == state["values"]["messages"][1]["artifact"] == report
    assert (state["next"], state["interrupts"][0]["value"]) == (["check"], report)
    assert (await api.threads.get_history(thread))[0]["values"] == state["values"]
    assert (await api.threads.get(thread))["values"] == state["values"]
    parts = [part async for part in api.runs.join_stream(thread, run["run_id"])]
    assert data_of(parts, "messages/complete")[-1][0]["artifact"] == report


class Holding(TypedDict, total=False):
    value: Any
    extra: str


async def test_values_that_json_lacks_are_converted(serving):
    at = datetime.time(1, 2, tzinfo=datetime.UTC)
    value = {"keys": {(1, "a"): {2: at}}, "time": at, "in": AIMessage("", id="1", at=at)}
    server, worker = serving(side_by_side(Holding, hold=lambda state: {"value": value}))
    thread = await new_thread(api := in_process(server))
    async with worker:
        waited = await api.runs.wait(thread, "steps", input={})
        parts = [part async for part in api.runs.stream(thread, "steps", input={})]
    assert waited["value"]["keys"] == {'[1,"a"]': {"2": "01:02:00+00:00"}}
    assert waited["value"]["time"] == waited["value"]["in"]["at"] == "01:02:00+00:00"
    assert data_of(parts, "values")[-1] == (await api.threads.get_state(thread))["values"] == waited


class Unprintable(BaseModel):
    n: int = 1

    @field_serializer("n")
    def refuse(self, n):
        raise ValueError("Never.")


async def test_a_failure_after_the_headers_is_sent_as_an_error(serving):
    server, worker = serving(side_by_side(Holding, hold=lambda state: {"value": Unprintable()}))
    api = in_process(server)
    async with worker:
        waited = await api.runs.wait(await new_thread(api), "steps", input={}, raise_error=False)
        parts = [part async for part in api.runs.stream(await new_thread(api), "steps", input={})]
    assert (parts[-1].event, parts[-1].data) == ("error", waited["__error__"])
    assert "Its log says why" in waited["__error__"]["message"]


def by_kind(config):
    if config["configurable"].get("kind") == "asking":
        return side_by_side(Holding, ask=ask)
    return side_by_side(Holding, other=lambda state: None)


async def test_a_thread_without_runs_is_read_with_the_assistant_in_its_metadata(serving):
    auth = auth_of_names()

    @auth.on.assistants
    async def own_only(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    server, worker = serving(by_kind, auth)
    ann, bob = (in_process(server, headers={"x-name": name}) for name in ("ann", "bob"))
    assistant = await ann.assistants.create("steps", config={"configurable": {"kind": "asking"}})
    thread = await new_thread(ann)
    async with worker:
        await ann.runs.wait(thread, assistant["assistant_id"], input={})
    copy = (await ann.threads.copy(thread))["thread_id"]
    await ann.runs.delete(thread, (await ann.runs.list(thread))[0]["run_id"])
    for each in (copy, thread):
        # Whoever may write metadata could otherwise use anyone's assistant.
        assert (await bob.threads.get_state(each))["next"] == []
        assert (await bob.threads.get(each))["interrupts"] == {}
        assert (await ann.threads.get_state(each))["next"] == ["ask"]
        assert len((await ann.threads.get(each))["interrupts"]) == 1
    await ann.threads.update(copy, metadata={"assistant_id": ["no", "id"]})
    assert (await ann.threads.get_state(copy))["next"] == []
