"""What any release has stored opens whole in this one."""

import base64
import json
import sys
from datetime import timedelta
from itertools import product

import pytest
from langgraph.types import Command
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.langgraph import LangGraphPlugin
from temporalio.worker import Replayer

from stepstore import Stepstore
from stepstore.server import running_worker
from stepstore.storage_driver import diff
from tests.released import approval, served
from tests.released.samples import read_sample, run_psql
from tests.server.support import APP
from tests.support.agents import Agent, chat_graph
from tests.support.codecs import ENCRYPTING
from tests.support.servers import create_namespace


async def restore(version, new_database, stack):
    """The URL of a sample's migrated database, and its namespaces."""
    released = read_sample(f"store-{version}")
    url = await new_database("template0")
    run_psql(url, released["dump"])
    s3 = stack.s3_client()
    assert released["objects"]
    for key, body in released["objects"].items():
        s3.put_object(Bucket="stepstore", Key=key, Body=base64.b64decode(body))
    assert "postgres:" in released["dump"]
    await Stepstore(url).migrate()
    return url, released["namespaces"]


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
async def test_a_released_store_opens_whole(version, new_database, open_store, bucket, stack):
    url, namespaces = await restore(version, new_database, stack)
    for namespace in namespaces:
        converter = ENCRYPTING if namespace["encrypted"] else DataConverter.default
        store, messages = await open_store(url, data_converter=converter), namespace["messages"]
        steps = await store.history.steps("thread", namespace=namespace["name"])
        assert len(steps) == len(messages) == 6
        for count, step in enumerate(steps):
            assert step.status == "completed"
            assert (await store.history.input(step))["messages"] == messages[:count]
            assert await store.history.delta(step) == {"messages": [messages[count]]}
            assert (await store.state_at(step))["messages"] == messages[: count + 1]

        where = {"namespace": namespace["name"]}
        before = await store.history.session("thread", **where)
        if version == "0.1":
            assert await store.history.messages("thread", **where) == []
        assert (await store.backfill(**where)).sessions == {"0.1": 1, "0.2": 3}.get(version, 0)
        assert (await store.backfill(**where)).sessions == 0
        listed = await store.history.messages("thread", **where)
        assert [(m.value, m.step_number) for m in listed] == list(
            zip(messages, range(1, 7), strict=True)
        )
        assert await store.history.session("thread", **where) == before
        found = await store.history.sessions(search=messages[0]["content"].split()[0], **where)
        assert len(found) == (not namespace["encrypted"])

        saver = store.checkpointer(namespace=namespace["name"])
        saved = [each async for each in saver.alist({"configurable": {"thread_id": "thread"}})]
        assert len(saved) == 10
        assert saved[0].checkpoint["channel_values"]["messages"] == messages

        history = WorkflowHistory.from_json("second", namespace["history"])
        result = history.events[-1].workflow_execution_completed_event_attributes.result
        assert (await store.data_converter.decode(result.payloads))[0]["messages"] == messages
        options = {"start_to_close_timeout": timedelta(seconds=60)}
        langgraph = LangGraphPlugin({"agent": chat_graph()}, default_activity_options=options)
        replayer = Replayer(workflows=[Agent], plugins=[store.plugin(), langgraph])
        await replayer.replay_workflow(history)


@pytest.mark.parametrize("version", ["0.2", "0.3"])
async def test_released_agents_go_on_after_approval(
    version, new_database, open_store, bucket, stack, monkeypatch
):
    url, namespaces = await restore(version, new_database, stack)
    for namespace, thread in product(namespaces, approval.THREADS):
        monkeypatch.setenv("TEMPORAL_NAMESPACE", namespace["name"])
        converter = ENCRYPTING if namespace["encrypted"] else DataConverter.default
        store = await open_store(url, data_converter=converter)
        session = await store.history.session(thread)
        assert session.status == "waiting"
        assert session.labels == ({} if namespace["encrypted"] else {"user_id": "ann"})
        model, *_ = await store.history.steps(thread)
        assert (await store.state_at(model))["messages"][0]["content"] == approval.QUESTION

        approved = Command(resume={"decisions": [{"type": "approve"}]})
        config = {"configurable": {"thread_id": thread}}
        state = await approval.agent(store.checkpointer()).ainvoke(approved, config)
        texts = [approval.QUESTION, "", "3", "it says 3"]
        assert [message.text.strip() for message in state["messages"]] == [t.strip() for t in texts]
        assert [message.text for message in await store.history.messages(thread)] == texts


@pytest.mark.parametrize("version", ["0.3"])
async def test_a_released_app_gives_the_same_answers_and_goes_on(
    version, new_database, open_store, connect, bucket, stack, monkeypatch
):
    monkeypatch.setattr(sys, "path", [*sys.path])  # Loading the app changes both of these.
    monkeypatch.setenv("SERVED_GREETING", "hello")
    url, namespaces = await restore(version, new_database, stack)
    for namespace in namespaces:
        name = await create_namespace(stack.temporal_address, namespace["name"])
        converter = ENCRYPTING if namespace["encrypted"] else DataConverter.default
        store = await open_store(url)
        client = await connect(store, namespace=name, data_converter=converter)
        assert all(namespace["served"].values())
        assert await served.read(store, client) == namespace["served"]

        api, (delayed, _) = served.api_of(store, client), namespace["served"]["runs"]
        async with running_worker(store, APP, client=client):
            await api.runs.join(served.THREAD, delayed["run_id"])
            state = await api.runs.wait(served.THREAD, served.ASSISTANT, input={"messages": ["go"]})
        texts = [message["content"].strip() for message in state["messages"]]
        assert texts == ["use shout", "", "ABC", "ABC", "later", "later", "go", "go"]


def test_a_released_body_with_an_escaped_prefix_decodes():
    base = b"".join(b'line %d says "hello"\n' % number for number in range(200))
    content = json.dumps(base.decode()).encode()
    assert (
        diff.decode(
            bytes.fromhex(
                "4a28b52ffd601c1245010008220c0032e231d783da78004e6a40df1ae0a606735283fbd6603735b0931a9650806f001e215c01"
            ),
            [base],
            len(content),
        )
        == content
    )


def test_a_released_body_that_shares_its_start_decodes():
    """The sample stores are too small to hold this form."""
    base = bytes(range(251)) * 1400
    body = bytes.fromhex(
        "530005004028b52ffd60ae5bcd0000486e65772067726f776e0300770c3db1c3fa63e07c20bf6486"
    )
    assert body.startswith(b"S")
    assert diff.decode(body, [base], len(base) + 6) == b"new" + base[3:] + b" grown"
