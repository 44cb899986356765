"""Whatever a graph does to its list of messages, each is listed once."""

import asyncio
import os
from random import Random

import pytest

from tests.conversations import scripted
from tests.conversations.graphs import Turn, said, thread
from tests.conversations.ways import WAYS, running

SEEDS = int(os.environ.get("CONVERSATION_SEEDS", "0"))


@pytest.mark.parametrize("way", WAYS)
async def test_each_message_is_listed_once_whatever_happens_to_the_list(way, store, connect, sql):
    builders = scripted.builders(in_temporal=way in ("saver", "no saver"))
    seeds = range(SEEDS or (12 if way == "plain" else 2))
    models = [
        scripted.Model(kind, Random(f"{way} {kind} {seed}"), f"{way} {kind} {seed}")
        for kind in scripted.STATES
        for seed in seeds[: 1 if kind == "added" else None]
    ]
    at_once = asyncio.Semaphore(4)

    async def converse(model):
        history = []
        for _ in range(3):
            message, script = model.turn()
            is_kept = way != "no saver" and model.kind != "replaced"
            given = {"messages": [message] if is_kept else [*history, message], "script": script}
            async with at_once:
                config = thread(model.name) | {"recursion_limit": 200}
                history = (await take(Turn(model.kind, given, config)))["messages"]

    async with running(way, store, connect, builders) as take:
        await asyncio.gather(*map(converse, models))

    expected = {model.name: [(each.role, each.text) for each in model.said] for model in models}
    assert {name: await said(sql, name) for name in expected} == expected
    for name, messages in expected.items():
        assert [(m.role, m.text) for m in await store.history.messages(name)] == messages
