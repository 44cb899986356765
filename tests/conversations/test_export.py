"""A thread's conversation agrees with its state, after moderation, edits, forks and copies."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, interrupt

from tests.conversations.graphs import Merged, Replaced, assistant, calling, thread, user
from tests.support.agents import chain

THREAD = thread("t")


async def exported(store, name="t"):
    return [each.text for each in await store.history.conversation(name)]


def texts(state):
    return [each.text for each in state["messages"]]


async def echo(state):
    return {"messages": [AIMessage(f"re {state['messages'][-1].text}")]}


REMOVALS = {
    "by id": lambda old: [RemoveMessage(old[-2].id)],
    "remove all": lambda old: [RemoveMessage(REMOVE_ALL_MESSAGES), *old[:-2], old[-1]],
    "overwrite": lambda old: Overwrite([*old[:-2], old[-1]]),
}


@pytest.mark.parametrize("how", REMOVALS)
async def test_a_draft_is_left_out_however_it_is_removed(how, run, store):
    async def write(state):
        return {"messages": [AIMessage("draft"), AIMessage("safe")]}

    async def moderate(state):
        return {"messages": REMOVALS[how](state["messages"])}

    app = await run(chain(write, moderate, state=Merged).compile())
    for text in ("a", "b"):
        state = await app.ainvoke({"messages": text}, THREAD)
    assert await exported(store) == texts(state) == ["a", "safe", "b", "safe"]
    assert len(await store.history.messages("t")) == 6


async def test_a_draft_is_left_out_of_a_list_with_no_reducer(run, store):
    async def write(state):
        return {"messages": [*state["messages"], assistant("draft")]}

    async def moderate(state):
        return {"messages": [*state["messages"][:-1], assistant("safe")]}

    app = await run(chain(write, moderate, state=Replaced).compile())
    # The second call replaces the whole list, and withdraws nothing by that.
    for _ in range(2):
        await app.ainvoke({"messages": [user("yes")]}, THREAD)
    assert await exported(store) == ["yes", "safe"] * 2


async def test_a_view_of_the_conversation_withdraws_nothing(run, store):
    class Viewed(Merged):
        shown: list

    async def show_all(state):
        return {"shown": state["messages"]}

    async def show_question(state):
        return {"shown": state["messages"][:1]}

    app = await run(chain(echo, show_all, show_question, state=Viewed).compile())
    await app.ainvoke({"messages": "a"}, THREAD)
    assert await exported(store) == ["a", "re a"]


@pytest.mark.parametrize("replaces", [False, True])
async def test_tool_calls_that_are_trimmed_within_a_turn_stay(replaces, run, store):
    async def work(state):
        pairs = ([calling(n), ToolMessage(n, tool_call_id=f"call-{n}")] for n in ("one", "two"))
        return {"messages": [each for pair in pairs for each in pair]}

    async def trim(state):
        task, *old, call, result = state["messages"]
        removed = [RemoveMessage(each.id) for each in old]
        return {"messages": Overwrite([task, call, result]) if replaces else removed}

    app = await run(chain(work, trim, state=Merged).compile())
    assert texts(await app.ainvoke({"messages": "task"}, THREAD)) == ["task", "", "two"]
    assert await exported(store) == ["task", "", "one", "", "two"]


@pytest.mark.parametrize("returns_all", [False, True])
@pytest.mark.parametrize("as_blocks", [False, True])
async def test_an_old_message_that_is_masked_in_place(as_blocks, returns_all, run, store):
    async def work(state):
        return {"messages": [AIMessage(str(number)) for number in range(9)]}

    async def mask(state):
        first = state["messages"][0]
        if as_blocks:
            first.content[0]["text"] = "card ****"
        else:
            first.content = "card ****"
        return {"messages": state["messages"] if returns_all else [first]}

    app = await run(chain(work, mask, state=Merged).compile())
    content = [{"type": "text", "text": "card 4111"}] if as_blocks else "card 4111"
    state = await app.ainvoke({"messages": [HumanMessage(content)]}, THREAD)
    assert await exported(store) == texts(state) == ["card ****", *"012345678"]
    assert [each.edited for each in await store.history.messages("t")] == [True] + [False] * 9


@pytest.mark.parametrize("images", [[], ["blurred"]])
async def test_an_image_that_is_replaced_or_removed(images, run, store):
    def content(images):
        return [{"type": "text", "text": "See"}, *({"type": "image", "url": i} for i in images)]

    async def blur(state):
        return {"messages": [HumanMessage(content(images), id=state["messages"][0].id)]}

    async def hand_back(state):
        return state

    app = await run(chain(blur, hand_back, state=Merged).compile())
    await app.ainvoke({"messages": [HumanMessage(content(["passport"]))]}, THREAD)
    (message,) = await store.history.conversation("t")
    assert (message.value["content"], message.edited) == (content(images), True)


@pytest.mark.parametrize(("given", "said"), [({"messages": "fixed"}, "fixed"), (None, "typo")])
async def test_a_fork_at_an_input(given, said, run, store):
    app = await run(chain(echo, state=Merged).compile())
    for text in ("a", "typo"):
        await app.ainvoke({"messages": text}, THREAD)
    states = [each async for each in app.aget_state_history(THREAD)]
    opened = next(each for each in states if each.metadata["source"] == "input")
    state = await app.ainvoke(given, opened.config)
    assert await exported(store) == texts(state) == ["a", "re a", said, f"re {said}"]


async def test_a_replay_keeps_the_update_of_a_command(run, store):
    async def ask(state):
        return {"messages": [HumanMessage(interrupt("?"))]}

    app = await run(chain(ask, state=Merged).compile())
    await app.ainvoke({"messages": "a"}, THREAD)
    waiting = await app.aget_state(THREAD)
    await app.ainvoke(Command(resume="no", update={"messages": [HumanMessage("extra")]}), THREAD)
    await app.ainvoke(None, waiting.config)
    state = await app.ainvoke(Command(resume="yes"), THREAD)
    assert await exported(store) == texts(state) == ["a", "extra", "yes"]


def merge_each(old, writes):
    for write in writes:
        old = add_messages(old, write)
    return old


@pytest.mark.parametrize("frequency", [4, 1000])
async def test_a_copy_lists_the_messages_of_a_delta_channel(frequency, run, store):
    class Deltas(TypedDict):
        messages: Annotated[list, DeltaChannel(merge_each, snapshot_frequency=frequency)]

    async def write(state):
        return {"messages": [AIMessage("draft", id="draft")]}

    async def moderate(state):
        return {"messages": [RemoveMessage("draft"), AIMessage("safe")]}

    app = await run(chain(write, moderate, state=Deltas).compile())
    for text in ("apple", "pear", "pear"):
        await app.ainvoke({"messages": [HumanMessage(text)]}, THREAD)
    await store.checkpointer().acopy_thread("t", "copy")
    state = await app.ainvoke({"messages": [HumanMessage("plum")]}, thread("copy"))
    assert await exported(store, "copy") == texts(state)
    assert texts(state)[::2] == ["apple", "pear", "pear", "plum"]
    assert len(await store.history.sessions(search="apple")) == 2
