"""Labels: where they come from, and what they select."""

from dataclasses import dataclass
from uuid import UUID

import pytest
from langgraph.types import Command, interrupt
from pydantic import SecretStr
from temporalio import workflow
from temporalio.langgraph import graph

from stepstore import Stepstore, WorkflowSaver
from stepstore.errors import ConfigurationError, NotFoundError, RefusedError
from tests.conversations import graphs
from tests.conversations.graphs import chat, rows, said, user
from tests.support.agents import chain, prose, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in


async def labels_of(store, name):
    return (await store.history.session(name)).labels


async def ids(store, **filters):
    return sorted(session.session_id for session in await store.history.sessions(**filters))


async def test_labels_come_from_the_config_and_from_outside(open_store, sql):
    store = await open_store(labels=["plan"])
    await chat(store, "t", user("Hi"), user_id=UUID(int=1), plan="free", colour="red")
    assert await labels_of(store, "t") == {"user_id": str(UUID(int=1)), "plan": "free"}

    await store.label("t", {"user_id": None, "reviewed": True}, team="a'; --")
    await chat(store, "t", user("Hi"), user_id="u2", plan="gold")
    expected = {"plan": "gold", "reviewed": "true", "team": "a'; --"}
    assert await labels_of(store, "t") == expected
    assert await sql.value("SELECT labels FROM stepstore.sessions") == expected
    assert await ids(store, labels={"plan": "gold", "reviewed": True}) == ["t"]
    assert await ids(store, labels={"plan": "gold", "reviewed": False}) == []

    app = chain(graphs.say_ok, state=graphs.Added).compile(checkpointer=store.checkpointer())
    for number, bad in enumerate([{"a": 1}, ["a"], "x" * 257, "a\0b", "", float("nan"), object()]):
        config = graphs.thread(f"bad-{number}", user_id=bad) | {"metadata": {"tenant_id": 5}}
        await app.ainvoke({"messages": []}, config)
        assert await labels_of(store, f"bad-{number}") == {"tenant_id": "5"}

    with pytest.raises(ConfigurationError, match="'plan' must be text"):
        await store.label("t", {"plan": ["a"]})
    with pytest.raises(NotFoundError):
        await store.label("nobody", plan="a")
    with pytest.raises(ConfigurationError, match="list of keys"):
        Stepstore("postgresql://localhost/unused", labels="plan")


class ObjectId:
    def __str__(self):
        return "507f1f77bcf86cd799439011"


@pytest.mark.parametrize(
    ("given", "label"), [(ObjectId(), str(ObjectId())), (SecretStr("u1"), None), (b"u1", None)]
)
async def test_an_object_is_a_label_if_it_prints_as_an_id(store, given, label):
    await chat(store, "t", user("Hi"), user_id=given)
    assert (await labels_of(store, "t")).get("user_id") == label
    if label:
        assert (await store.erase(labels={"user_id": given}, apply=True)).sessions == ["t"]


async def test_retention_selects_by_label(store, sql):
    for name, owner in [("a1", "alice-7"), ("a2", "alice-7"), ("a3", "alice-7"), ("b", "bob")]:
        await chat(store, name, user(f"{owner}'s words {prose(name, 5000)}"), user_id=owner)
    await store.label("a3", old=True)
    alice = {"user_id": "alice-7"}

    for bad, error in [("", ConfigurationError), (None, ConfigurationError), ("x", NotFoundError)]:
        with pytest.raises(error, match="user_id"):
            await store.erase(labels={"user_id": bad}, apply=True)
    for method, options in [(store.erase, {}), (store.prune, {"older_than": "0s"})]:
        with pytest.raises(ConfigurationError, match="empty"):
            await method(labels={}, apply=True, **options)
    assert len(await ids(store)) == 4

    await store.hold(labels=alice, reason="a dispute")
    assert sorted(hold.session_id for hold in await store.holds()) == ["a1", "a2", "a3"]
    with pytest.raises(RefusedError, match="held"):
        await store.erase(labels=alice, apply=True)
    await store.release(labels=alice)

    await store.prune(older_than="0s", labels={"old": True}, content_only=True, apply=True)
    assert await said(sql, "a3") == []
    assert await ids(store, search="words") == ["a1", "a2", "b"]
    assert await labels_of(store, "a3") == {**alice, "old": "true"}
    assert (await store.prune(older_than="0s", labels={"old": True}, apply=True)).sessions == 1
    assert await ids(store, labels=alice) == ["a1", "a2"]

    assert sorted((await store.erase(labels=alice, apply=True)).sessions) == ["a1", "a2", "a3"]
    assert not appears_in(sql.dump(), "alice-7")
    assert [name for (name,) in await rows(sql, "SELECT name FROM stepstore._scope")] == ["b"]
    assert len(await said(sql, "b")) == 2


async def test_a_pruned_thread_that_passes_to_another_user_is_theirs(store):
    await chat(store, "t", user("Hi"), user_id="alice")
    await store.prune(older_than="0s", apply=True)
    await chat(store, "t", user("Hi"), user_id="bob")
    with pytest.raises(NotFoundError):
        await store.erase(labels={"user_id": "alice"}, apply=True)
    assert await ids(store) == ["t"]


async def test_deleting_a_thread_deletes_its_messages_and_inputs(store, sql):
    await chat(store, "t", user("forget me"), user_id="u1")
    await store.checkpointer().adelete_thread("t")
    assert await store.history.messages("t") == await store.history.inputs("t") == []
    assert await ids(store, search="forget") == []
    await chat(store, "t", user("forget me"))
    assert await said(sql, "t") == [("user", "forget me"), ("assistant", "ok")]
    assert await labels_of(store, "t") == {"user_id": "u1"}


async def test_rekey_clears_plain_messages_and_unnamed_labels(open_store, sql):
    before = await open_store(labels=["tenant_id"])
    await chat(before, "pruned", user("hi"), user_id="plain-user")
    await before.prune(older_than="0s", apply=True)
    await chat(before, "t", user("plain words"), user_id="plain-user", tenant_id="acme")
    store = await open_store(data_converter=ENCRYPTING)
    await store.rekey()
    assert not appears_in(dumped := sql.dump(), "plain words")
    assert not appears_in(dumped, "plain-user")
    assert await labels_of(store, "t") == {"tenant_id": "acme"}
    assert await said(sql, "t") == [("user", None), ("assistant", None)]
    assert [m.text for m in await store.history.messages("t")] == ["plain words", "ok"]
    assert (await store.history.inputs("t"))[0].value == {"messages": [user("plain words")]}


@dataclass
class Context:
    user_id: str
    api_key: str = "hunter2"

    @property
    def tenant_id(self):
        raise LookupError("Nobody has signed in.")


@pytest.mark.parametrize("context", [Context("ann"), {"user_id": "ann"}], ids=["object", "dict"])
async def test_a_context_gives_labels(context, run, store):
    app = await run(chain(graphs.say_ok, state=graphs.Added).compile())
    await app.ainvoke({"messages": [user("Hi")]}, graphs.thread("t"), context=context)
    assert await labels_of(store, "t") == {"user_id": "ann"}


@workflow.defn(sandboxed=False)
class WithContext:
    @workflow.run
    async def run(self, name: str) -> None:
        app = graph("agent").compile(checkpointer=WorkflowSaver() if name == "saver" else None)
        await app.ainvoke({"messages": []}, graphs.thread(name), context={"user_id": name})


async def test_a_context_gives_labels_under_temporals_plugin(store, client):
    agent = chain(graphs.say_ok, state=graphs.Added)
    async with serving(client, agent, workflows=[WithContext]) as queue:
        for name in ("saver", "no saver"):
            await client.execute_workflow(WithContext.run, name, id=name, task_queue=queue)
            assert await labels_of(store, name) == {"user_id": name}


async def test_an_approver_is_a_participant_and_not_the_owner(run, store, sql):
    async def ask_twice(state):
        return {"messages": [graphs.assistant(interrupt("Go on?") + interrupt("Sure?"))]}

    app = await run(chain(ask_twice, state=graphs.Merged).compile())
    await app.ainvoke({"messages": "Hi"}, graphs.thread("t", user_id="ann", tenant_id="acme"))
    for name in ("clerk", "boss"):
        await app.ainvoke(Command(resume="Yes"), graphs.thread("t", user_id=name, tenant_id="acme"))
    session = await store.history.session("t")
    assert session.labels == {"user_id": "ann", "tenant_id": "acme"}
    assert session.participants == [{"user_id": "clerk"}, {"user_id": "boss"}]
    assert await sql.value("SELECT participants FROM stepstore.sessions") == session.participants


async def test_erasing_a_participant_names_the_other_users_thread(store, open_store, sql):
    for name, caller in [
        ("t", "ann"),
        ("t", "clerk"),
        ("t", "boss"),
        ("own", "clerk"),
        ("t", "ann"),
    ]:
        await chat(store, name, user(prose(caller, 5000)), user_id=caller)
    for caller in ("clerk", "boss"):
        (obstacle,) = (await store.erase(labels={"user_id": caller})).obstacles
        assert f"user_id={caller} took part in session t," in obstacle
        with pytest.raises(RefusedError, match="took part in session t"):
            await store.erase(labels={"user_id": caller}, apply=True)
    assert await ids(store) == ["own", "t"]

    await store.label("t", user_id="boss")
    assert (await store.history.session("t")).participants == [{"user_id": "clerk"}]
    await store.prune(older_than="0s", apply=True)
    assert (await store.erase(labels={"user_id": "clerk"})).obstacles
    assert (await store.erase(labels={"user_id": "boss"}, apply=True)).sessions == ["t"]
    assert (await store.erase(labels={"user_id": "clerk"}, apply=True)).sessions == ["own"]

    for caller in ("ann", "plain-clerk"):
        await chat(store, "u", user("Hi"), user_id=caller)
    await (await open_store(data_converter=ENCRYPTING)).rekey()
    assert not appears_in(sql.dump(), "plain-clerk")


async def test_a_copy_goes_to_its_first_caller_and_still_names_its_source(store):
    await chat(store, "t", user("Hi"), user_id="ann")
    for first, participants in [("ann", ["clerk"]), ("bob", ["ann", "clerk"])]:
        await store.checkpointer().acopy_thread("t", first)
        for caller in (first, "clerk"):
            await chat(store, first, user("Hi"), user_id=caller)
        session = await store.history.session(first)
        assert session.labels == {"user_id": first}
        assert [each["user_id"] for each in session.participants] == participants
