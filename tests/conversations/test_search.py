"""Finding sessions, and the commands that list and export them."""

import csv
import json
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from langgraph.types import Command

from stepstore.web.conversation import any_matches
from stepstore.web.marks import Search
from tests.conversations.graphs import Merged, ask, assistant, chat, rows, thread, user
from tests.support.agents import chain, prose
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"code": "ZFA04Y"}'}}
RESULT = {"role": "tool", "tool_call_id": "c", "content": json.dumps("one\nHATHAT café")}


async def test_search(store, sql):
    await chat(store, "order-1", user("I am mia_li_3668. Refund, please!"), user_id="Alice")
    await chat(store, "order-1", user("ZFA04Y"))
    middle = datetime.now(UTC)
    await chat(store, "order-2", user("Li and Mia: 3668 ÉTÉ 100% 予約を変更"))
    await chat(store, "other", assistant(None) | {"tool_calls": [CALL]}, RESULT)

    async def found(search=None, **filters):
        return sorted(s.session_id for s in await store.history.sessions(search=search, **filters))

    expected = {
        "zfa04y": ["order-1", "other"],
        "ZFA04": [],
        "refund ZFA04Y": ["order-1"],
        "refund? été": [],
        "mia_li_3668": ["order-1"],
        "3668": ["order-1", "order-2"],
        "été": ["order-2"],
        "予約": ["order-2"],
        "約予": [],
        "hathat CAFÉ": ["other"],
        "DER-": ["order-1", "order-2"],
        "-2": ["order-2"],
        "r-1r-": [],
        "alice": ["order-1"],
        "user_id=alice": ["order-1"],
        "content": [],
        **dict.fromkeys(["%", "_", "\\", "'", "a:* & !b", "\0", "(", "z" * 10_000], []),  # noqa: RUF024
    }
    assert {search: await found(search) for search in expected} == expected
    assert await found("3668", labels={"user_id": "Alice"}) == ["order-1"]
    assert await found(until=middle) == ["order-1"]
    assert await found("3668", since=middle) == ["order-2"]
    for since in ("1h", middle.replace(tzinfo=None)):
        assert "other" in {step.session_id async for step in store.history.stream(since=since)}
    assert len(await found(since=middle.date() - timedelta(days=1))) == 3
    assert len(await found(since=timedelta(hours=1))) == 3
    assert await found(until=timedelta(hours=1)) == []
    (session,) = await store.history.sessions(search="alice")
    assert session.preview == "I am mia_li_3668. Refund, please!"
    await chat(store, "long", user("Filler " * 3000 + "HXDUBJ Jm01mg 1234567"))
    assert await found("hxdubj JM01MG 1234567") == ["long"]
    assert await store.history.searches_messages()
    assert await rows(sql, "SELECT FROM pg_extension WHERE extname <> 'plpgsql'") == []


async def test_search_does_not_depend_on_the_keyboard(store):
    spellings = ["O'Brien's caf\u00e9", "O\u2019Brien\u2019s cafe\u0301"]
    for number, text in enumerate(spellings):
        await chat(store, f"short-{number}", user(text))
        await chat(store, f"long-{number}", user(f"{prose(1, 20_000)} {text}"))
    for search in spellings:
        assert len(await store.history.sessions(search=search)) == 4


async def test_every_word_that_people_and_models_write_is_found(open_store):
    def redact(value):
        return json.loads(json.dumps(value).replace("secret", "[gone]"))

    def long(words):
        return f"{prose(1, 20_000)} {words} secret {prose(2, 2000)}"

    store = await open_store(redact=redact)
    writing = {"name": "write", "arguments": json.dumps({"text": long("one\nlemur")})}
    blocks = [{"type": "text", "text": text} for text in (long("") + " okapi", "tapir")]
    many = " ".join(map(str, range(100_000, 150_000)))
    sessions = {
        "email": [user(long("(Mia.Li@example.org), ÉTÉ\0 予約を変更 wombat."))],
        "blocks": [{"role": "system", "content": blocks}],
        "call": [assistant(None) | {"tool_calls": [CALL | {"function": writing}]}],
        "result": [RESULT | {"content": long("wombat HXDUBJ")}],
        "huge": [assistant(f"{'x' * 5_000_000} {many} ibex"), user("quokka")],
    }
    for name, messages in sessions.items():
        await chat(store, name, *messages)
    app = chain(ask, state=Merged).compile(checkpointer=store.checkpointer())
    for given in ({"messages": []}, Command(resume={"verdict": "no", "why": long("gecko")})):
        await app.ainvoke(given, thread("answer"))

    expected = {
        **{word: ["email"] for word in ("mia.li@example.org", "été", "予約")},
        "WOMBAT": ["result", "email"],
        "li.mia": [],
        "okapi tapir": ["blocks"],
        "lemur": ["call"],
        "hxdubj": ["result"],
        "ibex quokka": ["huge"],
        "gecko": ["answer"],
        "secret": [],
    }
    for search, names in expected.items():
        assert [s.session_id for s in await store.history.sessions(search=search)] == names, search
    assert (await store.rekey()).copies == 0


async def test_commands(store, open_store, database_url):
    given = [user("=1+1 \x1b[2J"), assistant(None) | {"tool_calls": [CALL]}, RESULT]
    await chat(store, "mine", *given, user_id="u=1\x1b")
    await chat(store, "theirs", user("Hi"), user_id="u2")
    hidden = await open_store(data_converter=ENCRYPTING)
    hidden.checkpointer = lambda graph, make=hidden.checkpointer: make(namespace="hidden")
    await chat(hidden, "encoded", user("Hi"))
    mine = ("--label", "user_id=u=1\x1b")

    run = partial(stepstore_command, database_url)
    listed = await run("sessions", "zfa04y", "--since", "1h", *mine)
    table = await run("export", "--format", "csv", *mine)
    stats = await run("stats", "--json", *mine)
    encoded = await run("sessions", "Hi", "--namespace", "hidden")
    lines = await run("export", "--format", "conversations", *mine)
    assert "mine" in listed.out
    assert "theirs" not in listed.out
    assert "\x1b" not in listed.out
    labels = {"user_id": "u=1\x1b"}
    messages = [*given, assistant("ok")]
    assert json.loads(lines.out) == {"id": "mine", "labels": labels, "messages": messages}
    (row,) = csv.DictReader(table.out.splitlines())
    assert json.loads(row["labels"]) == labels
    assert [node["runs"] for node in json.loads(stats.out)["nodes"]] == [1]
    assert "only ids and labels were searched" in encoded.err

    for value, complaint in [("", "is empty. Nothing was deleted"), ("u", "nothing was changed")]:
        refused = await run("erase", "--label", f"user_id={value}", "--apply")
        assert (refused.code, complaint in refused.err) == (1, True)
    assert "Held 1 session" in (await run("hold", "--label", "user_id=u2")).out
    pruned = await run("prune", "--older-than", "0s", "--json", *mine)
    assert json.loads(pruned.out)["examples"] == ["mine"]
    await run("erase", *mine, "--apply")
    assert [session.session_id for session in await store.history.sessions()] == ["theirs"]


async def test_every_script_is_folded_and_split_alike(store):
    texts = {
        "hindi": "मुझे वापसी चाहिए।",
        "other hindi": "वाप सी",
        "german": "Die Straße.",
        "greek": "ΟΔΟΣ",
        "turkish": "İstanbul",
        "tamil": "பணத்தைத் திரும்ப",
        "wide": "\N{FULLWIDTH LATIN CAPITAL LETTER Q}7 \N{LATIN SMALL LIGATURE FI}nch",
    }
    for name, text in texts.items():
        await chat(store, name, user(text))
    await chat(store, "labelled", user("Hi"), tenant_id="Große")
    expected = {
        "वापसी": "hindi",
        "STRASSE": "german",
        "οδοσ": "greek",
        "istanbul": "turkish",
        "திரும்ப": "tamil",
        "q7 finch": "wide",
        "GROSSE": "labelled",
    }
    for search, name in expected.items():
        assert [s.session_id for s in await store.history.sessions(search=search)] == [name], search
        if name in texts:
            messages = await store.history.messages(name)
            marked = [any_matches([each], Search(f"{search}.")) for each in messages]
            assert marked == [True, False], search


async def test_a_long_result_and_an_error_are_found_by_any_word(run, store):
    async def look_up(state):
        return {"messages": [RESULT | {"content": f"{prose(1, 32_000)} Ms Lindqvist."}]}

    async def fail(state):
        raise ValueError(f"The card was declined. {prose(2, 20_000)} Ask the issuer.")

    app = await run(chain(look_up, fail, state=Merged).compile())
    with pytest.raises(ValueError, match="declined"):
        await app.ainvoke({"messages": "Hi"}, thread("t"))
    for search in ("lindqvist", "card declined", "issuer"):
        assert len(await store.history.sessions(search=search)) == 1, search
