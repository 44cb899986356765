"""What a support engineer does in the viewer, in a real browser."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from playwright.async_api import expect

from stepstore.web import create_app, pages, session_page
from tests.conversations.graphs import chat, user
from tests.support.agents import chain
from tests.support.codecs import ENCRYPTING
from tests.support.servers import eventually
from tests.web.graphs import SCRIPT

ANSWER = "Your flight leaves Oslo at 07:15. " * 40
FITS = "document.documentElement.scrollWidth <= innerWidth"
CLIPPED = """[...document.querySelectorAll('.card, .name, .n')]
    .filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth)
    .map(each => each.innerText)"""
LONG_NAME = "tenant-with-a-very-long-name-" * 4


def thread(name, **labels):
    return {"configurable": {"thread_id": name}, "metadata": labels}


def billed(text, **fields):
    tokens = {"input_tokens": 1_234_567_890, "output_tokens": 10, "total_tokens": 1_234_567_900}
    model = {"model_name": "gpt-4o", "model_provider": "openai"}
    return AIMessage(text, usage_metadata=tokens, response_metadata=model, **fields)


async def look_up(state):
    code = state["messages"][-1].content.split()[-1]
    call = {"id": "call-1", "name": "get_booking", "args": {"code": code}}
    return {"messages": [billed("", tool_calls=[call])]}


async def tools(state):
    return {"messages": [ToolMessage(json.dumps({"seat": "14C"}), tool_call_id="call-1")]}


async def reply(state):
    return {"messages": [AIMessage(ANSWER)]}


async def confirm(state):
    return {"messages": [AIMessage(f"You said {interrupt({'refund': SCRIPT})}")]}


async def crash(state):
    raise ValueError("No seats.")


def compiled(store, *nodes, **options):
    return chain(*nodes, state=MessagesState).compile(store.checkpointer(graph="desk"), **options)


def saying(text):
    return {"messages": [HumanMessage(text)]}


async def test_from_a_search_to_a_conversation_to_a_step(store, host, page):
    desk = compiled(store, look_up, tools, reply)
    await desk.ainvoke(saying("Please find ZFA04Y"), thread("mia", tenant_id=LONG_NAME))
    await desk.ainvoke(saying("Please find QX7PLM"), thread("noah", tenant_id=SCRIPT))
    with pytest.raises(ValueError, match="No seats"):
        await compiled(store, crash).ainvoke(saying("Upgrade me"), thread("olga"))
    url, listed = await host(create_app(store)), page.locator("td.id")

    await page.goto(url)
    await page.get_by_role("searchbox").fill("zfa04y")
    await page.get_by_role("button", name="Search").click()
    await expect(listed).to_have_text(["mia"])
    await expect(page.locator(".first-message")).to_have_text("Please find ZFA04Y")
    await listed.locator("a").click()

    messages = page.locator("#messages .message")
    roles = ["user", "assistant", "tool", "assistant"]
    await expect(messages.locator("> header b")).to_have_text(roles)
    await expect(messages.locator("time")).to_have_count(4)
    await expect(page.locator(".message.match")).to_have_count(2)
    await expect(messages.nth(2)).to_contain_text("get_booking")
    await expect(messages.nth(2).locator("dt, dd")).to_have_text(["seat", "14C"])
    await expect(messages.last.get_by_text(ANSWER)).to_be_visible()
    said, timeline = [await page.locator(i).bounding_box() for i in ("#conversation", "#timeline")]
    assert said["x"] + said["width"] <= timeline["x"] and said["y"] == timeline["y"]
    await expect(messages.locator("header a")).to_have_text(
        ["→ look_up", "look_up", "tools", "reply"]
    )
    await messages.nth(2).get_by_role("link").click()
    await expect(page.locator("h1")).to_have_text("tools")
    await page.get_by_role("link", name="Next").click()
    await expect(page.locator("h1")).to_have_text("reply")

    await page.goto(url)
    await page.get_by_label("Has a failed step").check()
    await page.get_by_role("button", name="Search").click()
    await expect(listed).to_have_text(["olga"])
    today, yesterday = (datetime.now(UTC).date() - timedelta(days=n) for n in (0, 1))
    for query, count in [(f"since={yesterday}&until={today}", 3), ("until=2020-01-01", 0)]:
        await page.goto(f"{url}/?{query}")
        await expect(listed).to_have_count(count)

    await page.goto(f"{url}/charts?until=2020-01-01")
    await expect(page.locator("#models .row")).to_have_count(0)
    await page.get_by_role("link", name="Hour", exact=True).click()
    await expect(page.locator("#models .name, #models .n")).to_have_text(
        ["gpt-4o", "$6,172.84", "2,469,135,800"]
    )
    await expect(page.locator("#nodes .name")).to_have_text(["look_up"])
    await page.locator("#labels").get_by_role("link", name=SCRIPT).click()
    await expect(listed).to_have_text(["noah"])

    for address in ("", "session?id=mia", "charts"):
        await page.goto(f"{url}/{address}")
        for width in (1280, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate(FITS), (width, address)
            assert await page.evaluate(CLIPPED) == [], (width, address)


async def test_watching_a_live_session(store, host, page):
    gate = asyncio.Event()

    async def slow(state):
        await gate.wait()
        return {"messages": [AIMessage(SCRIPT)]}

    async def listing(state):
        return {"messages": [ToolMessage("A long result. " * 100, tool_call_id="c")]}

    desk, status = compiled(store, listing, slow, confirm), page.locator("#state .status")
    stream = desk.astream(saying("Hello"), thread("live"), durability="sync")
    await anext(stream)
    rest = asyncio.create_task(collect(stream))
    await page.goto(f"{await host(create_app(store))}/session?id=live")
    await expect(status).to_have_text("running")
    await page.locator(".tool summary").click(timeout=20_000)

    gate.set()
    await rest
    await expect(status).to_have_text("waiting", timeout=20_000)
    await expect(page.locator("#pending dd")).to_have_text(SCRIPT)
    await expect(page.locator(".assistant .text")).to_have_text(SCRIPT)
    await expect(page.locator(".tool .text")).to_be_visible()

    await desk.ainvoke(Command(resume="yes"), thread("live"))
    await expect(status).to_have_text("completed", timeout=20_000)
    await expect(page.locator("#pending, main img")).to_have_count(0)
    await expect(page.locator(".message").last).to_contain_text("You said yes")
    await expect(page.locator(".step .name b")).to_have_text(["listing", "slow", *["confirm"] * 2])


async def collect(stream):
    return [each async for each in stream]


async def test_a_long_session_with_a_fork_and_a_huge_message(store, host, page, monkeypatch):
    monkeypatch.setattr(session_page, "MESSAGES_PER_PAGE", 6)
    monkeypatch.setattr(pages, "STEPS_PER_PAGE", 3)
    desk = compiled(store, reply)
    for text in ("word " * 1_000_000, "Second", "Third", "Fourth"):
        await desk.ainvoke(saying(text), thread("long"))
    before_reply = [s async for s in desk.aget_state_history(thread("long"), limit=2)][1]
    await desk.ainvoke(None, before_reply.config)
    await desk.ainvoke(saying("Last"), thread("long"), interrupt_before=["reply"])

    response = await page.goto(f"{await host(create_app(store))}/session?id=long")
    assert len(await response.body()) < 100_000
    await expect(page.locator("#pending")).to_have_text("Paused before reply")
    await expect(page.locator(".fork")).to_have_count(0)
    await page.locator("#message-1 summary").click()
    whole = await page.locator("#message-1 .rest a").get_attribute("href")
    fetched = "url => fetch(url).then(r => r.json()).then(message => message.content.length)"
    assert await page.evaluate(fetched, whole) == 5_000_000

    await page.get_by_role("link", name="Jump to the end").click()
    await expect(page.locator(".message", has_text="Last")).to_be_in_viewport()
    await expect(page.locator(".step .number")).to_have_text(["4", "5"])
    await expect(page.locator(".fork")).to_contain_text(["went back to before reply"] * 2)
    await page.get_by_role("link", name="Earlier messages").click()
    await expect(page.locator("#message-1")).to_be_visible()


async def test_a_search_opens_at_its_match(store, host, page):
    filler = [HumanMessage(f"Message {n}.") for n in range(1100)]
    order = {"items": [{"sku": f"a{n}"} for n in range(40)], "note": f"{SCRIPT} Ask for Ingrid."}
    results = [json.dumps(order), "log line\n" * 5000 + "Lost in Reykjavik."]
    filler[700], filler[1050] = (ToolMessage(text, tool_call_id="c") for text in results)
    await compiled(store, reply).ainvoke({"messages": filler}, thread("t"))
    url = await host(create_app(store))

    for typed, position, word in [("ingrid", 701, "Ingrid"), ("Reykjavik.", 1051, "Reykjavik")]:
        await page.goto(f"{url}/?q={typed}")
        await page.locator("td.id a").click()
        await expect(page.locator(f"#message-{position} mark")).to_have_text(word)
        await expect(page.locator("mark")).to_be_in_viewport()
    await page.get_by_role("link", name="Earlier messages").click()
    await expect(page.locator("#found")).to_contain_text("No message on this page")
    await page.goto(f"{url}/session?id=t&q=alert(1)</script>")
    await expect(page.locator(".match")).to_contain_text(SCRIPT)
    await page.goto(f"{url}/session?id=t#message-800")
    await expect(page.locator("#message-800")).to_be_in_viewport()


async def test_a_steps_link_outlasts_its_number(store, ask):
    gate = asyncio.Event()

    async def a_slow_one(state):
        await gate.wait()

    builder = StateGraph(MessagesState).add_node(a_slow_one).add_node(reply)
    app = builder.add_edge(START, "a_slow_one").add_edge(START, "reply")
    run = asyncio.create_task(app.compile(store.checkpointer()).ainvoke(saying("Hi"), thread("t")))

    async def steps():
        return await store.history.sessions() and await store.history.steps("t")

    (first,) = await eventually(steps)
    http = await ask(store)
    link = f"/step?id=t&step={first.key}"
    assert link.replace("&", "&amp;") in (await http.get("/session?id=t")).text
    gate.set()
    await run
    assert (first.number, (await store.history.step("t", first.key)).number) == (1, 2)
    assert "<h1>reply</h1>" in (await http.get(link)).text


async def test_a_message_names_its_attachments(store, ask):
    await chat(store, "t", user([{"type": "image", "url": "x"}, {"type": "<i>"}]))
    shown = await (await ask(store)).get("/session?id=t")
    assert "<summary>Details: image, &lt;i&gt;</summary>" in shown.text


async def test_encoded_messages_are_shown_but_not_searched(open_store, ask):
    store = await open_store(data_converter=ENCRYPTING)
    await compiled(store, confirm).ainvoke(saying("Please find ZFA04Y"), thread("t"))

    async def text(viewer, address):
        http = await ask(viewer, token="secret")
        return (await http.get(address, headers={"Authorization": "secret"})).text

    assert "only ids and labels were searched" in await text(store, "/?q=ZFA04Y")
    assert "ZFA04Y" in (shown := await text(store, "/session?id=t")) and "refund" in shown
    assert "STEPSTORE_DATA_CONVERTER" in await text(await open_store(), "/session?id=t")
