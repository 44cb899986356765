"""The events of each stream mode, and resuming from any of them."""

import asyncio

import pytest

from tests.server.support import OTHER_SERVER, data_of, held_run, new_thread, only_ours

USE_A_TOOL = {"messages": [{"role": "user", "content": "use shout"}]}


async def parts_of(api, graph, input, mode, thread=None, **options):
    stream = api.runs.stream(thread, graph, input=input, stream_mode=mode, **options)
    return [part async for part in stream]


async def test_values_updates_and_custom(api):
    parts = await parts_of(
        api, "asking", {}, ["values", "updates", "custom"], await new_thread(api)
    )
    assert parts[0].event == "metadata"
    assert data_of(parts, "custom") == [{"at": "first"}]
    assert data_of(parts, "updates")[0] == {"first": {"log": ["first"]}}
    for mode in ("values", "updates"):
        assert data_of(parts, mode)[-1]["__interrupt__"][0]["value"] == {"question": "Go on?"}


async def test_only_the_keys_of_the_output_schema_are_streamed(api):
    parts = await parts_of(api, "narrow", {"fail": False}, "values")
    assert data_of(parts, "values")[-1] == {"log": ["first"]}


async def test_tokens_add_up_to_the_final_message(api):
    parts = await parts_of(api, "chat", {"messages": ["a b c"]}, ["messages-tuple", "values"])
    tokens, final = data_of(parts, "messages"), data_of(parts, "values")[-1]["messages"][-1]
    assert [chunk["content"] for chunk, _ in tokens][:3] == ["a ", "b ", "c "]
    assert {(chunk["id"], chunk["type"]) for chunk, _ in tokens} == {
        (final["id"], "AIMessageChunk")
    }
    assert tokens[0][1]["langgraph_node"] == "model"
    assert (final["type"], final["content"], final["tool_calls"]) == ("ai", "a b c ", [])


async def test_the_older_messages_mode_is_cumulative(api):
    parts = await parts_of(api, "chat", USE_A_TOOL, "messages")
    assert [part.event for part in parts[1:3]] == ["messages/metadata", "messages/partial"]
    partial = [message for (message,) in data_of(parts, "messages/partial")]
    assert (partial[0]["tool_calls"][0]["args"], partial[-1]["content"]) == (
        {"text": "abc"},
        "ABC ",
    )
    ((result,),) = data_of(parts, "messages/complete")
    assert (result["type"], result["content"]) == ("tool", "ABC")


async def test_tasks_checkpoints_debug_and_errors(api):
    modes = ["tasks", "checkpoints", "debug"]
    parts = await parts_of(api, "steps", {"fail": True}, modes, await new_thread(api))
    error = {"error": "ValueError", "message": "It broke."}
    assert [each["name"] for each in data_of(parts, "tasks")] == [
        "first",
        "first",
        "second",
        "second",
    ]
    assert data_of(parts, "tasks")[-1]["error"] == error
    assert data_of(parts, "checkpoints")[-1]["next"] == ["second"]
    assert {each["type"] for each in data_of(parts, "debug")} == {
        "checkpoint",
        "task",
        "task_result",
    }
    assert data_of(parts, "error") == [error]


async def test_a_subgraphs_events_bear_its_namespace(api):
    inner = [
        p
        for p in await parts_of(api, "nested", {}, "updates", stream_subgraphs=True)
        if "|" in p.event
    ]
    assert inner[0].event.startswith("updates|inner:")
    assert inner[0].data == {"first": {"log": ["first"]}}
    assert not any("|" in part.event for part in await parts_of(api, "nested", {}, "updates"))


@only_ours
async def test_tools_lifecycle_and_the_end(api):
    parts = await parts_of(
        api, "delegating", {"messages": ["use delegate"]}, ["tools", "lifecycle", "updates"]
    )
    start, end = data_of(parts, "tools")
    assert start == {
        "event": "on_tool_start",
        "toolCallId": "call-1",
        "name": "delegate",
        "input": {"text": "abc"},
    }
    assert (end["event"], end["name"], end["output"]["content"]) == (
        "on_tool_end",
        "delegate",
        "abc ",
    )
    started, ended = (part for part in parts if "|" in part.event)
    assert started.event == ended.event == f"lifecycle|{started.data['namespace'][0]}"
    assert (started.data["event"], ended.data["event"]) == ("started", "completed")
    assert started.data["tool_call_id"] == "call-1"
    assert parts[-1].event == "end"
    assert parts[-1].data == {"run_id": parts[0].data["run_id"], "status": "success"}
    paused = await parts_of(api, "nested", {}, "lifecycle")
    assert [part.data["event"] for part in paused[1:-1]] == ["started", "interrupted"]


@only_ours
async def test_a_command_for_the_parent_reaches_the_caller(api):
    parts = await parts_of(api, "steps", {"leave": True}, "updates")
    assert (
        data_of(parts, "command")[0].items()
        >= {"graph": "__parent__", "update": {"log": ["left"]}}.items()
    )


@pytest.mark.parametrize("mode", ["messages-tuple", pytest.param("messages", marks=only_ours)])
async def test_a_stream_resumes_after_any_event(api, mode):
    thread = await new_thread(api)
    parts = await parts_of(api, "chat", USE_A_TOOL, [mode, "values"], thread, stream_resumable=True)
    run = parts[0].data["run_id"]

    async def after(id):
        return [part async for part in api.runs.join_stream(thread, run, last_event_id=id)]

    assert await after("-1") == parts
    for at in range(len(parts) - 1):
        if OTHER_SERVER and parts[at].id == parts[at + 1].id:
            continue  # `langgraph dev` gives all the events of one millisecond the same id.
        assert await after(parts[at].id) == parts[at + 1 :]


@only_ours
async def test_a_reader_joins_a_run_under_way_and_is_told_of_a_gap(api, gate):
    run = await held_run(api, gate, stream_mode=["updates", "custom"])
    ids = run["thread_id"], run["run_id"]
    stream = api.runs.join_stream(*ids, stream_mode="updates")
    assert [(await anext(stream)).event for _ in range(2)] == ["metadata", "updates"]
    gate.unlink()
    assert [part.event async for part in stream] == ["updates", "end"]
    lost = [part async for part in api.runs.join_stream(*ids, last_event_id="1700000000-0")]
    assert (lost[0].event, lost[0].data, lost[1].event) == (
        "gap",
        {"reason": "unknown_id"},
        "metadata",
    )


async def test_a_threads_stream_follows_each_of_its_runs(api):
    thread = await new_thread(api)
    await api.runs.wait(thread, "steps", input={})

    async def read(count, **options):
        parts, stream = [], await api.threads.join_stream(thread, **options)
        async for part in stream:
            parts.append(part)
            if [each.data.get("status") for each in parts].count("run_done") == count:
                return parts
        raise AssertionError("It has ended.")

    await api.runs.create(thread, "steps", input={}, after_seconds=1, stream_mode="updates")
    reading = asyncio.create_task(read(1))
    assert [part.event for part in await reading] == ["metadata", "updates", "updates", "metadata"]


@only_ours
async def test_a_threads_stream_resumes_and_gives_states(api):
    thread = await new_thread(api)
    first = await parts_of(api, "steps", {}, "updates", thread)
    await api.threads.update_state(thread, {"log": ["edit"]})
    modes = ["lifecycle", "state_update"]
    stream = await api.threads.join_stream(thread, last_event_id=first[1].id, stream_mode=modes)
    parts = [await anext(stream) for _ in range(3)]
    assert [part.event for part in parts] == ["metadata", "state_update", "state_update"]
    assert (parts[0].data["status"], parts[2].data["values"]["log"][-1]) == ("run_done", "edit")
    await stream.aclose()


async def test_a_run_of_message_tuples_is_joined_by_its_events_name(api):
    thread, modes = await new_thread(api), ["messages-tuple", "updates"]
    run = await api.runs.create(
        thread, "chat", input={"messages": ["a b"]}, stream_mode=modes, stream_resumable=True
    )
    joined = api.runs.join_stream(thread, run["run_id"], stream_mode="messages", last_event_id="-1")
    parts = [part async for part in joined]
    assert "".join(message["content"] for message, _ in data_of(parts, "messages")) == "a b "
    assert not data_of(parts, "updates")
