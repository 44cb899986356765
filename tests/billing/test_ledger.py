"""What becomes of model calls: prices, outages, retention and figures."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.types import RetryPolicy

from stepstore.errors import ConfigurationError
from stepstore.usage import results
from stepstore.usage.prices import list_price
from stepstore.usage.records import Usage
from tests.billing.cases import CLAUDE, GPT, HELLO, claude, gpt
from tests.billing.conftest import invoice, recorded
from tests.support.agents import Agent, Job, chain, serving
from tests.support.commands import ROOT, stepstore_command
from tests.support.servers import appears_in

TOTALS = """
SELECT day, model, service_tier, sum(calls) AS calls, sum(total_tokens) AS tokens, sum(cost) AS cost,
    sum(unpriced_calls) AS unpriced, sum(lost_calls) AS lost
FROM stepstore.token_usage GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
"""


def own_reply(model="own"):
    usage = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}
    return AIMessage("ok", usage_metadata=usage, response_metadata={"model_name": model})


async def talk(store, url, thread, **labels):
    """Calls three models, one of them without a price. Its first try fails."""
    tries = []

    async def answer(state):
        tries.append(await gpt(url, service_tier="flex").ainvoke(HELLO))
        if len(tries) == 1:
            raise ConnectionError
        return {"messages": [await claude(url).ainvoke(HELLO), own_reply()]}

    builder = chain(answer, state=MessagesState)
    builder.nodes["answer"].retry_policy = RetryPolicy(initial_interval=0, jitter=False)
    config = {"configurable": {"thread_id": thread}, "metadata": labels}
    await builder.compile(store.checkpointer()).ainvoke({"messages": []}, config)


def test_list_prices_follow_the_tier_the_cache_and_the_length_of_the_prompt():
    """The rates are the providers' own, per million tokens, in November 2026."""

    def price(model, tier=None, tokens=100_000, **counts):
        usage = Usage(
            model, None, tier, {"input_tokens": tokens, "output_tokens": 10_000, **counts}
        )
        return list_price(usage, datetime(2026, 11, 1, tzinfo=UTC)).cost

    assert price(GPT, cache_read_tokens=80_000) == Decimal("0.025") + Decimal("0.01") + Decimal(
        "0.1"
    )
    assert price(GPT, "flex", cache_read_tokens=80_000) == Decimal("0.135") / 2
    assert price(GPT, "priority", cache_read_tokens=80_000) == Decimal("0.135") * 2
    writes = {"cache_write_tokens": 100_000, "cache_write_1h_tokens": 40_000}
    assert price(CLAUDE, **writes) == Decimal("0.225") + Decimal("0.24") + Decimal("0.15")
    assert price(CLAUDE, tokens=300_000) == Decimal("1.8") + Decimal("0.225")
    assert price("no such model") is None
    assert price(GPT, "no such tier") is None


def test_a_response_with_no_id_is_compared_with_few_old_messages(monkeypatch):
    def reply(n):
        return {"role": "assistant", "content": "ok", "usage": {"input_tokens": n}}

    read, dict_of = [], results.dict_of
    monkeypatch.setattr(results, "dict_of", lambda value: read.append(1) or dict_of(value))
    state = {"messages": [reply(n) for n in range(1, 5000)]}
    old = [reply(1), state["messages"][2000], reply(4999)]
    assert results.new_responses({"messages": [*old, reply(7000)]}, [state]) == [reply(7000)]
    assert len(read) < 50


async def test_own_prices_and_currencies(store, namespace, providers, sql, database_url):
    await talk(store, providers.url("a"), "thread")
    listed = {model: row["cost"] for (model, _), row in invoice(providers, "a").items()}

    async def costs():
        return {model: row["cost"] for (model, _), row in (await recorded(sql, "")).items()}

    assert await costs() == listed | {"own": None}
    shown = await stepstore_command(database_url, "stats")
    assert (
        f"1 of 4 model calls have no price; the others cost {sum(listed.values()):.4f} USD"
        in shown.out
    )

    await sql(
        "INSERT INTO stepstore.model_prices VALUES "
        "('gpt-5', 99, 99, 99, NULL, NULL), ('gpt-5@flex', 0, 1e6, 0, NULL, NULL), "
        f"('{CLAUDE}', 0, 0, 1e6, 2e6, 5e6)"
    )
    output = providers.bill("a")[GPT, "flex"]["output_tokens"]
    assert await costs() == {GPT: output, CLAUDE: 900 + 2 * 200 + 5 * 100, "own": None}

    await sql(f"DELETE FROM stepstore.model_prices WHERE model = '{CLAUDE}'")
    assert (await stepstore_command(database_url, "prices", "--currency", "eur")).code == 0
    assert await costs() == {GPT: output, CLAUDE: None, "own": None}
    assert (await store.history.stats()).currency == "EUR"
    with pytest.raises(ConfigurationError, match="not a currency"):
        await store.update_prices(currency="dollars")


async def test_figures_by_label_and_time_and_after_removal(
    store, client, providers, sql, database_url
):
    for thread, user in (("first-thread", "alice"), ("second-thread", "alice"), ("third", "bob")):
        await talk(store, providers.url(user), thread, user_id=user)
    history, before = store.history, await sql(TOTALS)
    bills = {
        user: float(sum(row["cost"] for row in invoice(providers, user).values()))
        for user in ("alice", "bob")
    }
    by_user = await history.costs(label="user_id", since="1h", limit=5)
    assert [(row["label"], row["cost"]) for row in by_user] == list(bills.items())
    assert [row["calls"] for row in await history.costs("node", labels={"user_id": "bob"})] == [4]
    assert await sql.column(
        "SELECT sum(cost)::float8 FROM stepstore.token_usage WHERE labels ->> 'user_id' = 'bob'"
    ) == [bills["bob"]]
    bobs = await history.stats(labels={"user_id": "bob"}, since="1h")
    assert [row["session_id"] for row in bobs.largest] == ["third"]
    assert [row["runs"] for row in bobs.nodes] == [1]
    later = await history.stats(since=datetime.now(UTC) + timedelta(hours=1))
    assert (later.nodes, later.tokens, later.storage["blobs"]) == ([], [], 0)
    exported = json.loads((await stepstore_command(database_url, "export", "third")).out)
    assert exported["tokens"] == 1010 + sum(
        charge.input + charge.output for charge in providers.charges if charge.account == "bob"
    )
    with pytest.raises(ConfigurationError, match="Cannot sum costs by"):
        await history.costs("1; DROP TABLE")

    await store.checkpointer().adelete_thread("first-thread")
    await store.prune(older_than="0s", content_only=True, apply=True)
    assert await sql.value("SELECT count(*) FROM stepstore.model_calls") == 12
    await store.erase(labels={"user_id": "alice"}, apply=True)

    assert await sql(TOTALS) == before
    dump = sql.dump()
    assert not any(appears_in(dump, word) for word in ("alice", "first-thread", "second-thread"))
    await store.prune(older_than="0s", apply=True)
    assert await sql(TOTALS) == before
    assert sum(row["calls"] for row in (await history.stats()).tokens) == 12
    left = "SELECT session, run, key, node, called_at::time::text FROM stepstore._model_call"
    # One total for each model, and one for the lost calls.
    assert [set(row.values()) for row in await sql(f"{left}")] == [{None, "00:00:00"}] * 4


async def test_a_call_after_an_erasure_is_billed_without_its_ids(store, client, providers, sql):
    async def answer(state):
        while not await store.history.sessions():
            await asyncio.sleep(0.01)
        await store.erase("vanishing", apply=True)
        return {"messages": [await gpt(providers.url("a")).ainvoke(HELLO)]}

    app = chain(answer, state=MessagesState).compile(store.checkpointer())
    with pytest.raises(Exception, match="erased"):
        await app.ainvoke(
            {"messages": []}, {"configurable": {"thread_id": "vanishing"}}, durability="sync"
        )
    await store.close()

    assert await recorded(sql, "removed") == invoice(providers, "a")
    assert not appears_in(sql.dump(), "vanishing")


KILLED = """
import asyncio, os, sys
import openai
from langgraph.graph import MessagesState, StateGraph
from stepstore import Stepstore

async def main(database_url, url):
    async def answer(state):
        client = openai.AsyncOpenAI(base_url=url, api_key="none")
        await client.chat.completions.create(model="gpt-5", messages=[{"role": "user", "content": "a"}])
        while not await store.history.costs("model"):
            await asyncio.sleep(0.05)
        os._exit(9)

    async with Stepstore(database_url) as store:
        app = StateGraph(MessagesState).add_node(answer).set_entry_point("answer")
        print("genai_prices" in sys.modules, flush=True)
        await app.compile(store.checkpointer()).ainvoke({"messages": []}, {"thread_id": "killed"})

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_call_survives_a_process_that_dies_within_its_step(
    store, namespace, database_url, providers, sql
):
    url = providers.url("a")
    command = [sys.executable, "-c", KILLED, database_url, url]
    ended = await asyncio.to_thread(
        subprocess.run, command, cwd=ROOT, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (9, "False\n"), ended.stderr

    async def answer(state):
        return {"messages": [await gpt(url).ainvoke(HELLO)]}

    app = chain(answer, state=MessagesState).compile(store.checkpointer())
    await app.ainvoke(None, {"configurable": {"thread_id": "killed"}})

    assert await recorded(sql, "killed") == invoice(providers, "a")
    lost = await sql.column("SELECT lost FROM stepstore.model_calls ORDER BY called_at")
    assert lost == [True, False]


outage = {}


async def answer_in_an_outage(state):
    outage["stack"].enter_context(outage["proxy"].cut())
    await claude(outage["url"]).ainvoke(HELLO)
    return {"messages": [await gpt(outage["url"]).ainvoke(HELLO)]}


async def test_calls_wait_for_the_store_and_replace_the_reconcilers(
    open_store, connect, proxy, providers, sql
):
    outage.update(stack=ExitStack(), proxy=proxy, url=providers.url("a"))
    store, other = await open_store(proxy.url), await open_store()
    client = await connect(store)
    async with serving(client, chain(answer_in_an_outage)) as queue:
        await client.execute_workflow(Agent.run, Job({"messages": []}), id="run", task_queue=queue)
        await other.reconcile(await connect(other))
        assert list(await recorded(sql, "run")) == [(GPT, None)]
        outage["stack"].close()
    await store.close()

    assert await recorded(sql, "run") == invoice(providers, "a")


async def test_odd_results_fail_no_node(store, namespace, providers, sql):
    async def answer(state):
        model = gpt(providers.url("a"))
        async for _ in model.astream(HELLO, stream_usage=False):
            pass
        return {}

    async def odd(state):
        counts = [2**62, -5, True, "7", 1.5, None, [1]]
        replies = [{"content": "a", "usage": {"input_tokens": count}} for count in counts]
        huge = {"input_tokens": 5, "cache_read_tokens": 2**39, "iterations": [None, 3]}
        named = {"id": "\0", "model": "a\0" * 9999, "service_tier": 4, "usage": huge}
        return {"salt": replies, "messages": [named, named]}

    app = chain(answer, odd).compile(store.checkpointer())
    await app.ainvoke({"messages": []}, {"configurable": {"thread_id": "odd"}})

    rows = await sql(
        "SELECT node, calls, total_tokens, cost, unpriced_calls FROM stepstore.token_usage ORDER BY 1"
    )
    assert [tuple(row.values()) for row in rows] == [
        ("answer", 1, 0, None, 1),
        ("odd", 1, 5, None, 1),
    ]
