"""Agents that call agents, and what they cost, as a support engineer sees them in a browser."""

import asyncio
from contextlib import suppress

import pytest
from anthropic import AsyncAnthropic
from langchain.agents import create_agent
from langchain.tools import tool
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send
from openai import AsyncOpenAI
from playwright.async_api import expect
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy

from stepstore.web import create_app, pages
from tests.graphs.providers import providers
from tests.support.agents import Job, chain, run_agent
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in, eventually
from tests.web import agents
from tests.web.agents import MAIN_PROMPT, RESEARCH_PROMPT, TWO_FLIGHTS, running, says, thread

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
FITS = "document.documentElement.scrollWidth <= innerWidth"
BROKEN_WORDS = """() => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[A-Za-z]{2,16}/g)) {
        const range = new Range();
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        const lines = new Set([...range.getClientRects()].map((box) => box.top));
        if (lines.size > 1 && !texts.currentNode.parentElement.closest("code")) broken.push(word[0]);
    }
    return broken;
}"""


def figure(page, name):
    return page.locator(f".figures div:has(> dt:text-is('{name}')) dd")


@pytest.mark.parametrize("way", agents.WAYS)
async def test_parallel_subagents_an_approval_and_a_failure(way, store, client, host, page):
    url, config = await host(create_app(store)), thread("t")
    async with running(way, store, client, agents.desk()) as desk:
        await desk.ainvoke(says(TWO_FLIGHTS), config)
        await desk.ainvoke(says("Please refund the first one."), config)
        await page.goto(f"{url}/session?id=t")
        await expect(page.locator("#pending h2")).to_have_text(
            "clerk is waiting for approval to call refund"
        )
        await desk.ainvoke(APPROVE, config)
        with pytest.raises(KeyError):
            await desk.ainvoke(says("And NOPE00?"), config)
        await desk.ainvoke(says("Move my seat."), config)
    await page.reload()

    await expect(page.locator("#pending h2")).to_have_text(
        "support · pick_seat is waiting for an answer"
    )
    calls = page.locator("#message-2 > .call")
    for index, (code, other) in enumerate([("ZFA04Y", "QX7PLM"), ("QX7PLM", "ZFA04Y")]):
        call = calls.nth(index)
        roles = call.locator(".subagent .message > header b")
        await expect(roles).to_have_text(["brief", "assistant", "tool", "assistant"])
        await expect(call.locator(".brief header")).to_contain_text("from support to researcher")
        await expect(call.locator("> .conversation > .tool")).to_contain_text(code)
        await expect(call).not_to_contain_text(other)
        await expect(call.locator("summary .spend")).to_have_text("2,200 tokens · $0.0070")
    await calls.first.locator(".subagent > summary").click()
    await expect(calls.first.locator(".brief")).to_be_hidden()
    await expect(page.locator("#messages .user")).to_have_count(4)
    await expect(page.locator(".turn .spend")).to_have_text(
        [f"{1100 * n:,} tokens · ${0.0035 * n:.4f}" for n in (6, 4, 2, 1)]
    )
    await expect(figure(page, "Cost")).to_have_text("$0.0455")
    await expect(figure(page, "Failed")).to_have_text("1")
    await expect(page.locator(".stop + #turn-4")).to_have_count(1)
    await expect(page.locator(".stop")).to_contain_text("researcher · tools · get_booking")
    await expect(page.locator(".stop code")).to_have_text("KeyError: 'NOPE00'")
    await expect(page.locator("#timeline h2").first).to_have_text("support")
    for number in (1, 2):
        steps = page.locator(".step", has_text=f"researcher #{number}")
        await expect(steps.locator(".tools")).to_have_text("get_booking")
        await expect(steps.locator(".spend")).to_have_text(["1,100 tokens · $0.0035"] * 2)

    await calls.last.locator(".brief header a").click()
    await expect(page.locator("#input")).to_contain_text("Look up QX7PLM")
    await page.go_back()
    await calls.last.locator(".subagent .assistant > header a").last.click()
    await expect(page.locator("#system_prompt")).to_contain_text(RESEARCH_PROMPT)
    await expect(page.locator("#input .message > header b")).to_have_text(
        ["user", "assistant", "tool"]
    )
    await expect(figure(page, "Cost")).to_have_text("$0.0035")
    await expect(page.locator(".part .bad")).to_have_count(0)
    await page.go_back()
    await page.locator(".step", has_text="get_booking").first.click()
    await expect(page.locator("#input")).to_contain_text("get_booking")
    await page.go_back()
    await page.locator("#messages > .assistant > header a").last.click()
    await expect(page.locator("#system_prompt")).to_contain_text(MAIN_PROMPT)
    await expect(page.locator("#input")).to_contain_text(TWO_FLIGHTS)

    await page.goto(f"{url}/charts")
    await expect(page.locator("#agents .name, #agents b")).to_have_text(
        ["support", "$0.0210", "researcher", "$0.0175", "clerk", "$0.0070"]
    )
    await expect(figure(page, "Failures")).to_have_text("1")
    await expect(page.locator("#failures .name").first).to_have_text("researcher / tools")


async def test_a_page_that_begins_within_subagents_keeps_them_apart(store, host, page):
    desk = agents.desk().copy({"checkpointer": store.checkpointer()})
    await desk.ainvoke(says(TWO_FLIGHTS), thread("t"))
    await page.goto(f"{await host(create_app(store))}/session?id=t&from=3")
    await expect(page.locator("#messages > .subagent")).to_have_count(2)
    for code in agents.BOOKINGS:
        await expect(page.locator(".subagent", has_text=code).locator(".message")).to_have_count(4)


async def test_nothing_breaks_in_mid_word_or_leaves_a_narrow_screen(store, host, page):
    desk = agents.desk().copy({"checkpointer": store.checkpointer()})
    for text in (TWO_FLIGHTS, "Please refund the first one."):
        await desk.ainvoke(says(text), thread("t", user_id="mia"))
    url = await host(create_app(store, token="secret"))
    for address in ("?token=secret&label=user_id=mia", "session?id=t", "step?id=t&n=8", "charts"):
        await page.goto(f"{url}/{address}")
        for width in (1280, 1000, 320):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate(FITS), (address, width)
            assert await page.evaluate(BROKEN_WORDS) == [], (address, width)
            await expect(page.get_by_role("button", name="Sign out")).to_be_in_viewport(ratio=1)

    await page.clock.install()
    await page.goto(f"{url}/session?id=t")
    await page.clock.fast_forward("02:00:00")
    await expect(page.locator(".pause .n")).to_have_text("2 h")


async def test_the_cost_of_any_user_and_failed_tool_calls(store, host, page, monkeypatch):
    monkeypatch.setattr(pages, "SESSIONS_PER_PAGE", 2)
    solo = agents.retrying_agent().copy({"checkpointer": store.checkpointer()})
    for name in "abc":
        await solo.ainvoke(says("Thanks"), thread(name, user_id="mia"))
    await solo.ainvoke(says("Look up NOPE00"), thread("d", user_id="noah"))
    url, total = await host(create_app(store)), page.locator("#total")

    await page.goto(f"{url}/?label=user_id=mia")
    await expect(page.locator("td.cost")).to_have_text(["$0.0035"] * 2)
    await expect(total).to_have_text("3 sessions · 3,300 tokens · $0.0105")
    await page.get_by_role("link", name="Chart these").click()
    await expect(figure(page, "Cost")).to_have_text("$0.0105")
    await expect(page.locator("#tools .row")).to_have_count(0)
    await page.goto(f"{url}/?status=completed&graph=solo")
    await expect(total).to_have_text("4 sessions · 5,500 tokens · $0.0175")

    await page.get_by_label("Has a failed tool call").check()
    await page.get_by_role("button", name="Search").click()
    await expect(page.locator("td.id")).to_have_text(["d"])
    await expect(page.locator("td.state")).to_have_text("completed 1 failed tool call")
    await page.get_by_role("link", name="Chart these").click()
    await expect(page.locator("#tools .name, #tools b")).to_have_text(["get_booking", "1"])
    await expect(page.locator("#sessions .name, #sessions b")).to_have_text(["d", "$0.0070"])
    await page.goto(f"{url}/charts?q=thanks")
    await expect(page.locator("#labels .name, #labels b")).to_have_text(["mia", "$0.0105"])


@pytest.mark.parametrize("way", agents.WAYS)
async def test_cancelled_and_queued_runs_are_marked(way, store, client, host, page):
    holding, config = asyncio.Event(), thread("t")
    url, stops = await host(create_app(store)), page.locator("#messages > .stop")
    async with running(way, store, client, agents.retrying_agent(holding)) as solo:
        with pytest.raises(GraphRecursionError):
            await solo.ainvoke(says("Look up ZFA04Y"), config | {"recursion_limit": 2})
        held = asyncio.create_task(solo.ainvoke(says("Hold on."), config))
        await holding.wait()
        if way == "plain":
            held.cancel()
            await asyncio.wait([held])
            await solo.ainvoke(says("Thanks"), config)
        else:
            queued = asyncio.create_task(solo.ainvoke(says("Thanks"), config, if_busy="enqueue"))
            await eventually(lambda: has_three_runs(store))
            await page.goto(f"{url}/session?id=t")
            await expect(page.locator(".stop.queued .user")).to_contain_text("Thanks")
            await solo.cancel(config)
            await queued
            with suppress(Exception, asyncio.CancelledError):
                await held
    await page.goto(f"{url}/session?id=t")

    await expect(stops.locator(".status")).to_have_text(["failed", "cancelled"])
    await expect(stops.first).to_contain_text("GraphRecursionError")
    await expect(page.locator(".failed.stop + #turn-2, .cancelled.stop + #turn-3")).to_have_count(2)


async def has_three_runs(store):
    return len(await store.history.graph_runs("t")) == 3


async def test_a_task_and_a_send_show_what_they_were_given_and_fail_once(store):
    @task
    def check(code):
        raise ValueError(code)

    @entrypoint(store.checkpointer())
    async def audit(code):
        return await check(code)

    async def weigh(bag):
        return {}

    with pytest.raises(ValueError, match="ZFA04Y"):
        await audit.ainvoke("ZFA04Y", thread("t"))
    bags = [{"tag": f"{'x' * 5000}{n}"} for n in range(3)]
    builder = StateGraph(MessagesState).add_node(weigh)
    builder.add_conditional_edges(START, lambda _: [Send("weigh", bag) for bag in bags])
    await builder.compile(store.checkpointer()).ainvoke(says("Hi"), thread("u"))

    given = {step.node: await store.input_at(step) for step in await store.history.steps("t")}
    assert given == {"audit": "ZFA04Y", "check": None}
    assert (await store.history.session("t")).failed_steps == 1
    assert [await store.input_at(step) for step in await store.history.steps("u")] == bags


async def research(state):
    agent = create_agent(
        agents.Model(), [agents.get_booking], system_prompt=RESEARCH_PROMPT, name="researcher"
    )
    answer = await agent.ainvoke({"messages": state["messages"][-1:]})
    return {"messages": [{"role": "assistant", "content": answer["messages"][-1].text}]}


async def test_an_agent_in_a_node_under_temporals_plugin(store, client, host, page):
    def take(text):
        graph = chain(research, retry_policy=RetryPolicy(maximum_attempts=1))
        return run_agent(client, graph, Job(says(text), "t", "workflow"), text)

    with pytest.raises(WorkflowFailureError):
        await take("Look up NOPE00")
    await take("Look up ZFA04Y")
    url = await host(create_app(store))

    await page.goto(f"{url}/session?id=t")
    await expect(page.locator(".stop:has(+ #turn-2)")).to_contain_text("research · get_booking")
    await expect(page.locator(".stop")).to_have_count(1)
    await expect(page.locator(".turn .spend")).to_contain_text(["$0.0035", "$0.0070"])
    await page.locator(".step").last.click()
    await expect(page.locator("#system_prompt")).to_contain_text(RESEARCH_PROMPT)
    await page.goto(f"{url}/charts")
    await expect(page.locator("#agents .name, #agents b")).to_have_text(["researcher", "$0.0105"])


async def test_a_plain_graph_has_the_name_that_it_was_compiled_with(store, sql):
    async def answer(state):
        return {"messages": [await agents.Model().ainvoke(state["messages"])]}

    inner = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")

    @tool
    async def get_booking(code: str) -> str:
        """Ask the archive."""
        await inner.compile(name="archive").ainvoke(says(code))
        await inner.compile().ainvoke(says(code))
        return "Found."

    agent = create_agent(agents.Model(), [get_booking], checkpointer=store.checkpointer())
    await agent.ainvoke(says("Look up ZFA04Y"), thread("t"))
    await inner.compile(store.checkpointer(), name="front").ainvoke(says("Hi"), thread("u"))

    for view in ("steps", "model_calls"):
        query = f"SELECT graph, agent FROM stepstore.{view} WHERE node = 'answer' ORDER BY agent"
        assert [tuple(row.values()) for row in await sql(query)] == [
            (None, "archive"),
            (None, "get_booking"),
            ("front", None),
        ]


async def test_the_system_prompt_of_a_providers_own_client(store):
    async def ask(state):
        system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
        options = {"base_url": url, "api_key": "none", "max_retries": 0}
        async with AsyncOpenAI(**options) as openai, AsyncAnthropic(**options) as anthropic:
            await openai.chat.completions.create(model="gpt-4o", messages=[system, user])
            blocks = [{"type": "text", "text": text} for text in ("Be kind.", "Be exact.")]
            await anthropic.messages.create(model="m", max_tokens=9, system=blocks, messages=[user])

    with providers() as url:
        app = chain(ask, state=MessagesState).compile(store.checkpointer())
        await app.ainvoke(says("Hi"), thread("t"))

    (details,) = await store.history.details(await store.history.steps("t"))
    assert details.system_prompts == ["Be brief.", "Be kind.\n\nBe exact."]


async def test_a_system_prompt_is_content_and_is_stored_once(open_store, client, sql):
    store = await open_store(data_converter=ENCRYPTING)
    solo = agents.retrying_agent().copy({"checkpointer": store.checkpointer()})
    for name in ("deleted", "pruned", "erased", "erased", "kept"):
        await solo.ainvoke(says("Look up ZFA04Y"), thread(name))
    blobs = """
        SELECT count(DISTINCT details) FROM stepstore._attempt a
        JOIN stepstore._scope s ON s.id = a.session WHERE s.name = $1 AND node = 'model'
    """
    assert await sql.value(blobs, "erased") == 1
    assert not any(appears_in(sql.dump(), text) for text in (RESEARCH_PROMPT, "get_booking"))
    ids = await sql.column("SELECT DISTINCT details FROM stepstore._attempt WHERE node = 'model'")
    left = "SELECT count(*) FROM stepstore._blob WHERE id = ANY ($1)"

    await store.checkpointer().adelete_thread("deleted")
    await store.erase("erased", apply=True)
    await store.hold("kept")
    await store.prune(older_than="0s", content_only=True, apply=True)
    for _ in range(2):
        await store.gc(grace="0s", apply=True)

    assert (len(ids), await sql.value(left, ids)) == (4, 1)
    await solo.ainvoke(
        says("Thanks"), thread("deleted")
    )  # Its writer remembers a blob that is gone.
    reader = (await open_store(data_converter=ENCRYPTING)).history
    for name in ("kept", "deleted"):
        (details,) = await reader.details((await reader.steps(name))[-1:])
        assert details.system_prompts == [RESEARCH_PROMPT]
