"""With no setting, each plugin's activities become steps, messages and model calls."""

import asyncio
import os

import pytest
from temporalio import activity, workflow

from stepstore.history_sink.agent_plugins import with_whole_prompt
from tests.agent_plugins.common import INSTRUCTIONS, TIMEOUT, TURNS
from tests.agent_plugins.environment import python_with_plugins
from tests.billing.conftest import invoice, recorded
from tests.conversations.graphs import YES_OK, assistant, said, user
from tests.support.agents import serving
from tests.support.commands import ROOT
from tests.support.providers import Providers


@pytest.mark.timeout(600)  # The first installs the plugins.
@pytest.mark.parametrize(
    ("plugin", "variant", "graph", "model"),
    [
        ("deepagents", "usual", "Support", "claude-sonnet-4-5"),
        ("deepagents", "own tool", "Support", "claude-sonnet-4-5"),
        ("openai_agents", "usual", "Support", "gpt-5"),
        ("openai_agents", "streamed", "Support", "gpt-5"),
        ("pydantic_ai", "usual", "support", "gpt-5"),
    ],
)
async def test_a_conversation(plugin, variant, graph, model, store, client, database_url, sql):
    python = await asyncio.to_thread(python_with_plugins)
    with Providers() as providers:
        settings = {"DATABASE_URL": database_url, "PROVIDER_URL": providers.url("agent")}
        # The OpenAI Agents SDK would otherwise send its traces to OpenAI.
        settings["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        command = python, "-m", f"tests.agent_plugins.with_{plugin}", variant
        program = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, env=os.environ | settings
        )
        assert await program.wait() == 0
    assert (await store.reconcile(client)).failures == {}

    assert await recorded(sql, "") == invoice(providers, "agent")
    for session in ("thread" if plugin == "deepagents" else "recorded", "unrecorded"):
        steps = await store.history.steps(session)
        # Only a workflow's worker can tell that an ordinary activity is a tool.
        is_ordinary = plugin != "pydantic_ai" and variant != "own tool"
        tools = [] if session == "unrecorded" and is_ordinary else ["lookup"]
        assert [(step.graph, step.node, step.status, step.tokens is None) for step in steps] == [
            (graph, name, "completed", name in tools) for name in (model, *tools, model, model)
        ]
        assert "ZFA04Y" in str(await store.history.input(steps[1]))
        where = f"WHERE session_id = '{session}' ORDER BY position"
        shown = await sql(f"SELECT role, text FROM stepstore.messages {where}")
        exact = [(each.role, each.text) for each in await store.history.messages(session)]
        assert [tuple(row.values()) for row in shown] == exact
        assert [
            (role, text.partition(" ")[0] if role == "assistant" else text) for role, text in exact
        ] == [
            ("system", INSTRUCTIONS),
            ("user", TURNS[0]),
            ("assistant", ""),
            ("tool", "ZFA04Y is confirmed"),
            ("assistant", '{"answer":'),
            ("user", TURNS[1]),
            ("assistant", '{"answer":'),
        ]
        calls = await sql(
            f"SELECT name, arguments, status, duration FROM stepstore.tool_calls {where}"
        )
        assert [tuple(call.values()) for call in calls] == [
            ("lookup", {"query": "ZFA04Y"}, "success", steps[1].duration if tools else None)
        ]
        labels = (await store.history.session(session)).labels
        assert labels == ({"user_id": "u1"} if session == "thread" else {})


@activity.defn(name="invoke_model_activity")
async def say_ok(request: dict) -> dict:
    return {"output": [assistant("ok") | {"id": activity.info().activity_id}]}


@workflow.defn(sandboxed=False)
class KeptByTheProvider:
    @workflow.run
    async def run(self) -> None:
        for previous in (None, "first", "second"):
            request = {"input": [user("yes")], "tracing": 0, "previous_response_id": previous}
            await workflow.execute_activity(say_ok, request, start_to_close_timeout=TIMEOUT)


async def test_a_user_repeats_their_words_while_the_provider_keeps_the_history(client, sql):
    async with serving(client, workflows=[KeptByTheProvider], activities=[say_ok]) as queue:
        await client.execute_workflow(KeptByTheProvider.run, id="t", task_queue=queue)
    assert await said(sql, "t") == YES_OK * 3


def test_a_bare_string_given_to_the_openai_agents_sdk_is_the_users_message():
    given = {"input": "Hello", "system_instructions": None, "model_settings": {}, "tracing": 0}
    assert with_whole_prompt(given) == {"messages": [{"role": "user", "content": "Hello"}]}
