"""The analytics views, and the SQL in docs/reference/sql.md, against figures worked out here."""

import asyncio
import re
import statistics
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, timedelta
from decimal import Decimal
from uuid import uuid4

import asyncpg
import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.converter import StorageDriverStoreContext, StorageDriverWorkflowInfo
from temporalio.exceptions import ApplicationError

from tests.support.agents import Agent, Job, chain, prose, run_agent, serving
from tests.support.codecs import ENCRYPTING
from tests.support.commands import ROOT
from tests.support.servers import appears_in, bucket_contents

DOC = (ROOT / "docs/reference/sql.md").read_text()
DOC += (ROOT / "docs/guides/conversations.md").read_text()
SECTIONS = dict(re.findall(r"^##+ ([^\n]+)\n(.*?)(?=^##|\Z)", DOC, re.M | re.S))
SQL = {
    title: found[1]
    for title, text in SECTIONS.items()
    if (found := re.search(r"```sql\n(.*?)```", text, re.S))
}
PRICES = re.search(r"```sql\n(.*?)```", (ROOT / "docs/guides/costs.md").read_text(), re.S)[1]
COLUMNS = """
SELECT c.relname, c.relkind = 'v' AS is_view, a.attname, format_type(a.atttypid, NULL) AS type,
    col_description(c.oid, a.attnum) AS comment
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0
WHERE c.relnamespace = 'stepstore'::regnamespace AND c.relkind IN ('r', 'v') ORDER BY a.attnum
"""
RETRIES = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=3)
SECRET = "the confidential answer"

# Each is 1,000 tokens in, 400 of them cached, and 50 out.
RESPONSES = {
    "langchain": AIMessage(
        SECRET,
        id="m1",
        usage_metadata={
            "input_tokens": 1000,
            "output_tokens": 50,
            "total_tokens": 1050,
            "input_token_details": {"cache_read": 400},
        },
        response_metadata={
            "model_name": "langchain",
            "token_usage": {"prompt_tokens": 1000, "completion_tokens": 50},
        },
    ).model_dump(),
    "my-model": {
        "id": "m2",
        "model": "my-model",
        "choices": [{"message": {"role": "assistant", "content": "b"}}],
        "usage": {
            "prompt_tokens": 1000,
            "completion_tokens": 50,
            "prompt_tokens_details": {"cached_tokens": 400},
        },
    },
    "responses": {
        "id": "m3",
        "model": "responses",
        "output": [],
        "usage": {
            "input_tokens": 1000,
            "output_tokens": 50,
            "input_tokens_details": {"cached_tokens": 400},
        },
    },
    "anthropic": {
        "model": "anthropic",
        "content": [{"type": "text", "text": "d"}],
        "usage": {
            "input_tokens": 500,
            "cache_creation_input_tokens": 100,
            "cache_read_input_tokens": 400,
            "output_tokens": 50,
        },
    },
    "gemini": {
        "modelVersion": "gemini",
        "candidates": [{"content": {"parts": [{"text": "e"}]}}],
        "usageMetadata": {
            "promptTokenCount": 1000,
            "cachedContentTokenCount": 400,
            "candidatesTokenCount": 30,
            "thoughtsTokenCount": 20,
        },
    },
    None: {
        "output": {"message": {"role": "assistant", "content": [{"text": "f"}]}},
        "usage": {"inputTokens": 600, "cacheReadInputTokens": 400, "outputTokens": 50},
    },
}


async def ask_models(state):
    return {"messages": [*RESPONSES.values(), {"usage": {"input_tokens": "many"}}, {"usage": 3}]}


async def repeat(state):
    return {"messages": state["messages"]}


async def answer(state):
    message = RESPONSES["my-model"] | {
        "type": "ai",
        "tool_calls": [{"function": {"name": "search"}}],
    }
    return {"messages": [message, {"content": prose("answer", 9000), "tool_calls": None}]}


async def flaky(state):
    """Fails as many times as `steps` says."""
    if activity.info().attempt <= state["steps"]:
        raise ApplicationError("No luck.", type="Busy")
    await asyncio.sleep(0.02 * state["steps"])
    return {}


async def approve(state):
    return {"salt": interrupt("Go on?")}


async def run_flaky(client, sessions, *later):
    graph = chain(answer, flaky, *later, retry_policy=RETRIES)
    async with serving(client, graph) as queue:

        async def run(name, failures):
            job = Job({"messages": [], "steps": failures}, name, "memory")
            done = client.execute_workflow(Agent.run, job, id=name, task_queue=queue)
            if failures < RETRIES.maximum_attempts:
                return await done
            with pytest.raises(WorkflowFailureError):
                return await done

        await asyncio.gather(*(run(*session) for session in sessions.items()))


@asynccontextmanager
async def as_reader(database_url):
    """A connection with the documented role. Roles belong to the cluster, so its name is unique."""
    role = f"reader_{uuid4().hex}"
    connection = await asyncpg.connect(database_url)
    try:
        await connection.execute(SQL["A read-only role"].replace("stepstore_reader", role))
        await connection.execute(f"SET ROLE {role}")
        yield connection
    finally:
        await connection.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")
        await connection.close()


def columns_in(section):
    return re.findall(r"^- `(\w+)` \((.+?)\): (.+)$", section.replace("\n  ", " "), re.M)


def common_columns_of(section):
    common = {column[0]: column for column in columns_in(SECTIONS["Common columns"])}
    listed = section.partition("Common columns: ")[2].partition("\n")[0]
    return [common[name] for name in re.findall(r"`(\w+)`", listed)]


async def test_every_public_column_has_a_comment_and_is_in_the_reference(sql):
    public = [row for row in await sql(COLUMNS) if not row["relname"].startswith("_")]
    assert [row for row in public if not row["comment"]] == []
    documented = {
        (title.strip("`"), *column)
        for title, text in SECTIONS.items()
        if title.startswith("`")
        for column in [*columns_in(text), *common_columns_of(text)]
    }
    assert documented == {
        (
            row["relname"],
            row["attname"],
            row["type"].replace("timestamp with time zone", "timestamptz"),
            row["comment"],
        )
        for row in public
    }


async def test_the_role_reads_the_views_and_nothing_else(database_url, sql):
    relations = {row["relname"]: row["is_view"] for row in await sql(COLUMNS)}
    readable = set()
    async with as_reader(database_url) as reader:
        for name in relations:
            try:
                await reader.execute(f"SELECT FROM stepstore.{name}")
            except asyncpg.InsufficientPrivilegeError:
                continue
            readable.add(name)
        for write in (PRICES, "DELETE FROM stepstore.retention_log"):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await reader.execute(write)
    assert readable == {name for name, is_view in relations.items() if is_view and name[0] != "_"}


async def test_the_documented_queries(client, database_url, sql):
    await run_flaky(client, {"order-17": 1, "doomed": 3}, approve)
    await sql(PRICES)
    await sql(PRICES)
    # The faults that two of the queries look for: a run dropped unread, and a late reconciler.
    await sql("UPDATE stepstore._run SET status = 'unknown' WHERE status = 'failed'")
    await sql("UPDATE stepstore._run SET due_at = now() - interval '1h' WHERE status = 'unknown'")
    cost, both = Decimal(600 * 300 + 400 * 30 + 50 * 1500) / 10**8, ["doomed", "order-17"]
    expected = {
        "The steps of one session": {"node": ["answer", "flaky", "approve"], "attempt": [1, 2, 1]},
        "The slowest nodes": {"node": ["answer", "approve", "flaky"], "runs": [2, 1, 2]},
        "What fails most": {"node": ["flaky"], "error_type": ["Busy"], "failures": [4]},
        "The cost of retries": {"node": ["flaky"], "lost_attempts": [3], "lost_tokens": [0]},
        "Sessions waiting for approval": {"session_id": ["order-17"]},
        "Runs that completed with history missing": {"workflow_id": ["doomed"]},
        "Runs that the reconciler is behind on": {"workflow_id": ["doomed"]},
        "Cost by day and model": {"model": ["my-model"], "tokens": [2100], "cost": [2 * cost]},
        "Cost for each tenant": {"tenant": [None], "tokens": [2100], "cost": [2 * cost]},
        "Check tool calls": {"name": ["search"], "calls": [2], "errors": [0]},
        "The sessions that take the most space": {"session_id": both},
    }
    assert set(SQL) == {*expected, "A read-only role"}
    async with as_reader(database_url) as reader:
        for title, columns in expected.items():
            found = Counter(
                tuple(row[c] for c in columns) for row in await reader.fetch(SQL[title])
            )
            assert found == Counter(zip(*columns.values(), strict=True)), title


async def test_node_stats(store, client, sql):
    failures = {"a": 0, "b": 0, "c": 1, "d": 2, "e": 3}
    await run_flaky(client, failures)
    seconds = [(await store.history.step(name, 2)).duration.total_seconds() for name in failures]
    quantiles = statistics.quantiles(seconds, n=20, method="inclusive")

    nodes = {row.pop("node"): row for row in (await store.history.stats()).nodes}

    assert nodes["flaky"] == {
        "graph": "agent",
        "agent": None,
        "runs": 5,
        "failures": 1,
        "failure_rate": 1 / 5,
        "retries": 1 + 2 + 2,
        "retry_rate": 3 / 5,
        "p50_seconds": pytest.approx(quantiles[9]),
        "p95_seconds": pytest.approx(quantiles[18]),
    }
    assert [nodes["answer"][key] for key in ("runs", "failures", "retries")] == [5, 0, 0]
    for row in await sql("SELECT * FROM stepstore.node_stats"):
        assert {"namespace": store.namespace, "node": row["node"], **nodes[row["node"]]} == row


@pytest.mark.parametrize("converter", [None, ENCRYPTING], ids=["plain", "encrypted"])
async def test_token_usage_counts_each_providers_response_once(open_store, connect, sql, converter):
    store = await open_store(data_converter=converter)
    await run_agent(await connect(store), chain(ask_models, repeat), Job({"messages": []}))
    await sql(PRICES)
    await sql("INSERT INTO stepstore.model_prices VALUES ('gemini', 2, 10)")
    costs = {"my-model": Decimal("0.00267"), "gemini": Decimal("0.0025")}
    day = (await store.history.step("run", 1)).ended_at.astimezone(UTC).date()

    rows = await sql(
        "SELECT model, session_id, node, day, calls, input_tokens, cached_input_tokens, "
        "output_tokens, total_tokens, cost FROM stepstore.token_usage"
    )

    assert Counter(tuple(row.values()) for row in rows) == Counter(
        (model, "run", "ask_models", day, 1, 1000, 400, 50, 1050, costs.get(model))
        for model in RESPONSES
    )
    assert appears_in(sql.dump(), SECRET) is (converter is None)


async def reply(state):
    usage = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}
    return {"messages": [AIMessage("Yes", usage_metadata=usage)]}


async def test_equal_replies_of_branches_are_separate_calls(store, namespace, sql):
    """They have no ids until the reducer gives them some, and a later node returns them again."""
    builder = StateGraph(MessagesState).add_node(reply).add_node(repeat).add_edge("reply", "repeat")
    builder.add_conditional_edges(START, lambda state: [Send("reply", state)] * 3)
    app = builder.compile(checkpointer=store.checkpointer())

    await app.ainvoke({"messages": []}, {"configurable": {"thread_id": "votes"}})

    assert await sql("SELECT node, calls, total_tokens FROM stepstore.token_usage") == [
        {"node": "reply", "calls": 3, "total_tokens": 27}
    ]


async def test_storage_usage(stack, open_store, bucket, namespace, sql):
    store = await open_store(s3_url=f"s3://{bucket}", s3_threshold=0)
    texts = {"first": [prose(1, 50_000), prose(1, 50_000) + "more"], "second": [prose(2, 9000)]}
    expected, before = [], 0
    for name, versions in texts.items():
        target = StorageDriverWorkflowInfo(namespace=namespace, id=name)
        payloads = [Payload(data=text.encode()) for text in versions]
        for payload in payloads * 2:
            await store.driver().store(StorageDriverStoreContext(target=target), [payload])
        total = sum(map(len, bucket_contents(stack.s3_client(), bucket).values()))
        handed_over, stored, before = sum(p.ByteSize() for p in payloads), total - before, total
        assert 0 < stored < handed_over
        expected.append((namespace, name, name, len(payloads), handed_over, stored, stored))

    rows = await sql("SELECT * FROM stepstore.storage_usage ORDER BY scope")
    assert [tuple(row.values())[:-1] for row in rows] == expected

    in_postgres = Payload(data=prose(3, 9000).encode())
    await (
        (await open_store()).driver().store(StorageDriverStoreContext(target=target), [in_postgres])
    )
    body = await sql.value("SELECT body FROM stepstore._blob WHERE body IS NOT NULL")
    assert (await store.history.stats()).storage == {
        "blobs": 4,
        "payload_bytes": sum(row[4] for row in expected) + in_postgres.ByteSize(),
        "stored_bytes": total + len(body),
        "s3_bytes": total,
    }
