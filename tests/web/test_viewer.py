import json
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from temporalio.client import WorkflowFailureError
from temporalio.converter import DataConverter

from stepstore._util.text import escape_id
from stepstore.web import create_app, pages
from tests.checkpoints.test_updates import TWO, returning
from tests.checkpoints.workflows import thread
from tests.support.agents import Job, chain, chat, chat_graph, run_agent
from tests.support.codecs import AesCodec, ContextCodec
from tests.support.commands import stepstore_command
from tests.web import graphs

BACKGROUND = "getComputedStyle(document.body).backgroundColor"


async def download(page, part):
    async with page.expect_download() as started:
        await page.locator(f"#{part} > header a").click()
    return json.loads((await (await started.value).path()).read_bytes())


async def test_from_the_list_to_a_step_of_the_demo(
    stack, database_url, namespace, sql, serve, page, tmp_path
):
    (folder := tmp_path / "notes").mkdir()
    files = {f"{n}.txt": f"TODO: tidy shelf {n}\n" + "plain words\n" * 3000 for n in range(4)}
    for name, text in files.items():
        (folder / name).write_text(text)
    demo = await stepstore_command(database_url, "demo", folder, "--report", tmp_path / "out.md")
    assert demo.code == 0, demo.err
    (run,) = await sql("SELECT * FROM stepstore.runs")

    await page.goto(await serve())
    light = await page.evaluate(BACKGROUND)
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate(BACKGROUND) != light
    await page.get_by_role("link", name=run["session_id"]).click()

    nodes = ["plan", *["read"] * 4, "analyse", "check", "report"]
    await expect(page.locator(".step .name b")).to_have_text(nodes)
    await expect(page.locator(".step.branch .name b")).to_have_text(["read"] * 4)
    await expect(page.get_by_text("4 in parallel")).to_be_visible()
    await expect(page.get_by_role("link", name="Open in Temporal")).to_have_attribute(
        "href",
        f"{stack.temporal_ui}/namespaces/{namespace}/workflows/"
        f"{run['workflow_id']}/{run['run_id']}/history",
    )
    retried = page.locator(".step", has_text="2 attempts")
    failed = await retried.locator(".bar.failed").bounding_box()
    assert failed["x"] < (await retried.locator(".bar.completed").bounding_box())["x"]

    await retried.click()
    await expect(page.locator("h1")).to_have_text("analyse")
    await expect(page.locator("#attempts .status")).to_have_text(["failed", "completed"])
    await expect(page.locator("#attempts")).to_contain_text("fails this node once")
    await expect(page.locator("#delta")).to_contain_text("TODO: tidy shelf 3")
    folded = page.locator("#input details.long").first
    await expect(folded.locator(".text")).to_be_hidden()
    await folded.locator("summary").click()
    await expect(folded.locator(".text")).to_be_visible()
    assert (await download(page, "input"))["documents"] == files

    await page.get_by_role("link", name="Charts").click()
    await expect(page.locator("#duration .row")).to_have_count(5)
    await expect(page.locator("#failures .name, #failures .n")).to_have_text(["analyse", "0", "1"])
    await expect(page.locator("#storage .name")).to_have_text([run["session_id"]])


async def test_a_conversation_a_wait_and_a_failure_in_a_mounted_app(store, client, host, page):
    given = {"messages": [["user", "Will it rain?"]]}
    with pytest.raises(WorkflowFailureError):
        await run_agent(client, graphs.troubled_graph(), Job(given, "mail", "workflow", ["yes"]))
    await run_agent(client, graphs.troubled_graph(), Job(given, "asking", "workflow"), "second")
    url = await host(Starlette(routes=[Mount("/admin/agents", create_app(store))]))

    await page.goto(f"{url}/admin/agents")
    await expect(page.locator("td.id")).to_have_text(["asking", "mail"])
    await page.get_by_label("Status").select_option("waiting")
    await page.get_by_role("button", name="Search").click()
    await expect(page.locator("td.id")).to_have_text(["asking"])
    await page.get_by_role("link", name="asking").click()
    await expect(page.locator(".line").last).to_contain_text("Waiting for an answer")
    await expect(page.locator("#pending .text")).to_have_text("Send the forecast?")

    await page.goto(f"{url}/admin/agents/session?id=mail")
    statuses = ["completed", "interrupted", "completed", "failed"]
    await expect(page.locator(".step .status")).to_have_text(statuses)
    await expect(page.locator(".line").nth(2)).to_contain_text("Waited for an answer")
    await expect(page.locator(".branch")).to_have_count(0)
    await expect(page.locator("#run-error")).to_contain_text(graphs.SCRIPT)
    await expect(page.locator("#messages .tool .text")).to_have_text(graphs.SCRIPT)
    await expect(page.locator(".answer .text")).to_have_text("yes")
    await expect(page.locator("main script, main img")).to_have_count(0)
    await page.locator(".step", has_text=graphs.SCRIPT).click()
    await expect(page.locator("#error")).to_contain_text(graphs.SCRIPT)
    roles = page.locator("#input .message > header b")
    await expect(roles).to_have_text(["user", "assistant", "tool"])
    await expect(page.locator("#input .call b")).to_have_text("weather")
    await expect(page.locator("#input .call dd")).to_have_text("Oslo")
    await expect(page.locator("#input .tool .text")).to_have_text(graphs.SCRIPT)
    await expect(page.locator("script, main img")).to_have_count(0)

    await page.goto(f"{url}/admin/agents/step?id=mail&n=2")
    await expect(page.locator("#interrupts")).to_contain_text("Send the forecast?")
    await page.get_by_role("link", name="Charts").click()
    await expect(page.locator("#models .name, #models .n")).to_have_text(
        ["small", "no price", "3,080"]
    )


async def test_odd_ids_and_searches_stay_text(store, namespace, host, page):
    odd = ["a/b?c=d&e#f%20+", "..", graphs.SCRIPT, "nul\0\n\\n\x1b[2J", "\ud800 日本", "x" * 3000]
    for name in odd:
        await graphs.record_plainly(store, name)
    url = await host(create_app(store))

    for name in odd:
        await page.goto(f"{url}/?{urlencode({'q': escape_id(name)})}")
        await page.locator("td.id a").click()
        await expect(page.locator("h1")).to_have_text(escape_id(name))
        await page.locator(".step").click()
        await expect(page.locator("#delta dd")).to_have_text("1")
    for typed in ("' OR 1=1; DROP TABLE stepstore._scope --", "_", '"><script>alert(3)</script>'):
        await page.goto(url)
        await page.get_by_role("searchbox").fill(typed)
        await page.get_by_role("button", name="Search").click()
        await expect(page.get_by_text("No session matches")).to_be_visible()
        await expect(page.get_by_role("searchbox")).to_have_value(typed)


async def test_paging_keeps_the_filters(store, client, host, page, monkeypatch):
    monkeypatch.setattr(pages, "SESSIONS_PER_PAGE", 2)
    monkeypatch.setattr(pages, "STEPS_PER_PAGE", 2)
    await run_agent(client, chat_graph(), chat(3, 10))
    for name in "abc":
        await graphs.record_plainly(store, name)
    url = await host(create_app(store))

    await page.goto(f"{url}/?graph=notes")
    await expect(page.locator("td.id")).to_have_text(["c", "b"])
    await page.get_by_role("link", name="Next").click()
    await expect(page.locator("td.id")).to_have_text(["a"])
    await expect(page.get_by_role("link", name="Next")).to_have_count(0)

    await page.goto(f"{url}/session?id=run")
    await expect(page.locator(".step .number")).to_have_text(["1", "2"])
    await page.get_by_role("link", name="Next").click()
    await page.locator(".step").click()
    await page.locator(".back a").click()
    await expect(page.locator(".step .number")).to_have_text(["3"])


async def test_a_50_mb_value_gives_a_small_page_and_a_whole_download(store, client, host, page):
    await run_agent(client, chain(graphs.hoard), Job({"messages": []}))

    response = await page.goto(f"{await host(create_app(store))}/step?id=run&n=1")

    assert len(await response.body()) < 100_000
    await expect(page.locator("#delta .toggle")).to_have_text("50,000,000 characters")
    assert await download(page, "delta") == await graphs.hoard({})


async def test_bad_addresses_get_a_page_that_explains(store, namespace, ask):
    await graphs.record_plainly(store, "one")
    http = await ask(store)
    for address, status, words in [
        ("/session?id=other", 404, "no session other"),
        ("/session?id=%00%ff", 404, "no session"),
        ("/step?id=one&n=2", 404, "no step 2"),
        ("/step?id=one&n=-1", 400, "whole number"),
        ("/step?id=one", 400, "whole number"),
        ("/session", 400, "names no session"),
        ("/?page=" + "9" * 30, 400, "whole number"),
        ("/?page=999999999", 200, "No session matches"),
        ("/?q=%00&status=%00&graph=%00", 200, "No session matches"),
        ("/session?id=one&page=999999999", 200, "No steps"),
        ("/value?id=one&n=1&part=other", 400, "is one of"),
        ("/step?id=one&step=%00", 404, "no step"),
        ("/message?id=one&n=1", 404, "no message 1"),
        ("/session?id=one&from=999999999&q=%00", 200, "No messages"),
        ("/?label=user", 400, "key=value"),
        ("/?label=a=%00", 400, "must be text"),
        ("/?since=soon", 400, "Cannot read the time"),
        ("/?until=9999-12-31", 400, "year"),
        ("/charts?since=0001-01-01", 400, "year"),
        ("/charts?range=all&label=%00", 200, "Cost by model"),
        ("/elsewhere", 404, "Not Found"),
    ]:
        response = await http.get(address)
        assert (response.status_code, words in response.text) == (status, True), address
    assert (await http.post("/session?id=one")).status_code == 405


async def test_an_empty_store_has_pages(store, ask):
    http = await ask(store)
    assert "no sessions yet" in (await http.get("/")).text
    assert "Nothing is stored yet" in (await http.get("/charts")).text


@pytest.mark.parametrize("codec", [AesCodec, ContextCodec])
async def test_encrypted_steps_need_the_codec(open_store, connect, ask, codec):
    writer = await open_store(data_converter=DataConverter(payload_codec=codec()))
    await run_agent(await connect(writer), chain(graphs.assistant), Job({"messages": []}))

    keyed = await ask(writer, token="secret")
    shown = await keyed.get("/step?id=run&n=1", headers={"Authorization": "Bearer secret"})
    keyless = await ask(await open_store(), token="secret")
    hidden = await keyless.get("/step?id=run&n=1", headers={"Authorization": "Bearer secret"})

    assert "Let me look." in shown.text
    assert "Let me look." not in hidden.text
    assert "STEPSTORE_DATA_CONVERTER" in hidden.text


async def test_a_step_that_updates_one_key_twice_shows_both(store, ask):
    await returning(TWO).compile(store.checkpointer()).ainvoke({"log": []}, thread("t"))
    page = (await (await ask(store)).get("/step?id=t&n=1")).text
    delta = page[page.index("Delta") :]
    assert "first" in delta and "second" in delta
