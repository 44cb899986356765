"""Threads and their states, through the real SDK."""

from uuid import uuid4

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import Command
from langgraph_sdk import get_sync_client

from tests.server.support import held_run, new_thread, only_ours, status_of


async def test_a_thread_is_created_changed_and_deleted(api):
    id = str(uuid4())
    made = await api.threads.create(thread_id=id, metadata={"a": 1})
    assert (made["thread_id"], made["status"], made["values"]) == (id, "idle", None)
    assert await status_of(api.threads.create(thread_id=id)) == 409
    again = await api.threads.create(thread_id=id, metadata={"a": 2}, if_exists="do_nothing")
    assert again["metadata"] == {"a": 1}
    assert (await api.threads.update(id, metadata={"b": [2]}))["metadata"] == {"a": 1, "b": [2]}
    assert await api.threads.update(id, metadata={"a": 3}, return_minimal=True) is None
    assert (await api.threads.get_state(id))["values"] == {}
    assert await api.threads.get_history(id) == []
    await api.runs.wait(id, "steps", input={})
    await api.threads.delete(id)
    for call in (api.threads.get, api.threads.delete, api.threads.get_state, api.runs.list):
        assert await status_of(call(id)) == 404
    await api.threads.create(thread_id=id)
    assert await api.runs.wait(id, "steps", input={}) == {"log": ["first", "second"]}
    assert len(await api.runs.list(id)) == 1
    assert await status_of(api.threads.get("not-a-uuid")) == 422


async def test_search_filters_sorts_and_carries_values(api):
    own = {"group": str(uuid4())}
    ids = [
        await new_thread(api, metadata=own | {"n": n, "in": {"tags": [n, "x"]}}) for n in range(4)
    ]
    await api.runs.wait(ids[0], "steps", input={"log": ["zero"]})
    await api.runs.wait(ids[1], "asking", input={})
    await api.runs.wait(ids[2], "steps", input={"fail": True}, raise_error=False)

    async def found(metadata=None, **options):
        options = {"sort_by": "created_at", "sort_order": "asc"} | options
        threads = await api.threads.search(metadata=own | (metadata or {}), **options)
        return [ids.index(each["thread_id"]) for each in threads]

    assert await found() == [0, 1, 2, 3]
    assert await found(sort_by=None, sort_order=None) == [2, 1, 0, 3]
    assert await found(limit=2, offset=1, sort_order="desc") == [2, 1]
    assert await found({"graph_id": "steps"}) == [0, 2]
    assert await found({"n": 3}) == [3]
    assert await found({"n": "3"}) == []
    assert await found(ids=ids[1:3]) == [1, 2]
    assert [await found(status=each) for each in ("idle", "interrupted", "error")] == [
        [0, 3],
        [1],
        [2],
    ]
    assert await found(values={"fail": True}, ids=ids[:3]) == [2]
    assert await api.threads.count(metadata=own) == 4
    assert await api.threads.count(metadata=own, status="idle") == 2
    assert await api.threads.count(metadata=own | {"graph_id": "steps"}, values={"fail": True}) == 1
    (asking,) = await api.threads.search(ids=[ids[1]])
    assert asking["values"] == {"log": ["first"]}
    ((interrupt,),) = asking["interrupts"].values()
    assert interrupt["value"] == {"question": "Go on?"}
    extract = {"last": "values.log[-1]", "none": "values.log[9]", "n": "metadata.n"}
    assert await api.threads.search(ids=ids[:1], select=["status"], extract=extract) == [
        {"status": "idle", "extracted": {"last": "second", "none": None, "n": 0}}
    ]


@only_ours
async def test_a_filter_matches_parts_of_nested_metadata(api):
    own = {"group": str(uuid4())}
    await new_thread(api, metadata=own | {"in": {"tags": [1, "x"], "nul": "a\0"}})
    matching = [{"in": {}}, {"in": {"tags": ["x"]}}, {"in": {"tags": [1.0], "nul": "a\0"}}]
    others = [{"in": []}, {"in": {"tags": "x"}}, {"in": {"tags": [True]}}, {"tags": [1]}]
    counts = [await api.threads.count(metadata=own | each) for each in matching + others]
    assert counts == [1, 1, 1, 0, 0, 0, 0]


async def test_state_history_updates_and_forks(api):
    thread = await new_thread(api)
    await api.runs.wait(thread, "steps", input={"log": ["in"]}, metadata={"turn": 1})
    history = await api.threads.get_history(thread)
    assert [each["next"] for each in history] == [[], ["second"], ["first"], ["__start__"]]
    assert (
        history[0]["parent_checkpoint"]["checkpoint_id"]
        == history[1]["checkpoint"]["checkpoint_id"]
    )
    assert history[0]["metadata"].items() >= {"turn": 1, "graph_id": "steps"}.items()
    assert history[1]["tasks"][0]["result"] == {"log": ["second"]}
    assert len(await api.threads.get_history(thread, metadata={"source": "input"})) == 1
    middle = history[1]["checkpoint"]
    for place in ({"checkpoint": middle}, {"checkpoint_id": middle["checkpoint_id"]}):
        assert (await api.threads.get_state(thread, **place))["values"] == {"log": ["in", "first"]}

    forked = await api.threads.update_state(
        thread, {"log": ["x"]}, as_node="first", checkpoint=middle
    )
    assert (await api.threads.get(thread))["status"] == "interrupted"
    assert await api.runs.wait(thread, "steps", checkpoint=forked["checkpoint"]) == {
        "log": ["in", "first", "x", "second"]
    }
    again = await api.runs.wait(thread, "steps", checkpoint_id=middle["checkpoint_id"])
    assert again == (await api.threads.get(thread))["values"] == {"log": ["in", "first", "second"]}

    copy = (await api.threads.copy(thread))["thread_id"]
    await api.threads.delete(thread)
    assert (await api.threads.get_state(copy))["values"] == again


@only_ours
async def test_history_takes_each_shape_of_before_and_selects(api, http):
    thread = await new_thread(api)
    await api.runs.wait(thread, "steps", input={"fail": False})
    history = await api.threads.get_history(thread)
    middle = history[1]["checkpoint"]
    for before in (middle["checkpoint_id"], middle, {"configurable": middle}):
        assert await api.threads.get_history(thread, before=before, limit=1) == history[2:3]
    assert (await http.get(f"/threads/{thread}/history?limit=2")).json() == history[:2]
    assert await api.threads.get_state(thread, select=["values.fail", "next"]) == {
        "values": {"fail": False},
        "next": [],
    }
    assert await status_of(api.threads.get_state(thread, checkpoint_id=str(uuid4()))) == 404
    assert await status_of(api.threads.update_state(thread, {}, as_node="nowhere")) == 422


async def test_a_subgraphs_state_is_read_and_resumed(api):
    thread = await new_thread(api)
    paused = await api.runs.wait(thread, "nested", input={})
    assert paused["__interrupt__"][0]["value"] == {"question": "Go on?"}
    (task,) = (await api.threads.get_state(thread))["tasks"]
    assert (await api.threads.get_state(thread, task["checkpoint"]))["next"] == ["ask"]
    (task,) = (await api.threads.get_state(thread, subgraphs=True))["tasks"]
    assert task["state"]["values"] == {"log": ["first"]}
    # As Agent Chat UI answers: with an empty input, and the newest checkpoint without its thread.
    head = (await api.threads.get_state(thread))["checkpoint"]
    del head["thread_id"]
    done = await api.runs.wait(
        thread, "nested", input={}, command={"resume": "yes"}, checkpoint=head
    )
    assert done == {"log": ["first", "yes"]}
    assert (await api.threads.get(thread))["status"] == "idle"


async def test_a_busy_thread_refuses_an_update_and_can_be_deleted(api, gate):
    thread = (await held_run(api, gate))["thread_id"]
    assert (await api.threads.get(thread))["status"] == "busy"
    assert await status_of(api.threads.update_state(thread, {"log": ["x"]})) == 409
    await api.threads.delete(thread)
    assert await status_of(api.threads.get(thread)) == 404


def test_the_sync_client_and_remote_graph(url):
    with get_sync_client(url=url, api_key=None) as api:
        thread = api.threads.create()["thread_id"]
        events = [part.event for part in api.runs.stream(thread, "steps", input={})]
        assert events[:3] == ["metadata", "values", "values"]
        remote, config = (
            RemoteGraph("asking", sync_client=api),
            {"configurable": {"thread_id": str(uuid4())}},
        )
        assert remote.invoke({}, config)["__interrupt__"][0]["value"] == {"question": "Go on?"}
        assert remote.get_state(config).interrupts[0].value == {"question": "Go on?"}
        assert remote.invoke(Command(resume="yes"), config) == {"log": ["first", "yes"]}
        remote.update_state(config, {"log": ["more"]})
        assert next(remote.get_state_history(config)).values == {"log": ["first", "yes", "more"]}
        assert set(remote.get_graph().nodes) == {"__start__", "first", "ask", "__end__"}
        with pytest.raises(RemoteException, match="It broke"):
            RemoteGraph("steps", sync_client=api).invoke({"fail": True})


async def test_a_remote_graph_is_a_node_of_a_local_one(api):
    builder = StateGraph(MessagesState).add_node("far", RemoteGraph("chat", client=api))
    graph = builder.add_edge(START, "far").compile()
    result = await graph.ainvoke({"messages": [{"role": "user", "content": "a b"}]})
    assert [each.text for each in result["messages"]] == ["a b", "a b "]


async def test_a_copy_of_an_interrupted_thread_is_interrupted(api):
    thread = await new_thread(api)
    await api.runs.wait(thread, "asking", input={})
    copy = (await api.threads.copy(thread))["thread_id"]
    (found,) = await api.threads.search(ids=[copy], status="interrupted")
    assert (found["status"], len(found["interrupts"])) == ("interrupted", 1)
    await api.threads.delete(copy)
    assert (await api.threads.create(thread_id=copy))["status"] == "idle"
