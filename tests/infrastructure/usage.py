"""Small, real uses of a store, for tests of what it runs on."""

import traceback
from random import Random
from uuid import uuid4

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from stepstore import Stepstore


def _config(thread):
    return {"configurable": {"thread_id": thread, "checkpoint_ns": ""}}


async def save(store, thread):
    """Write a checkpoint whose value does not compress, and return that value."""
    value = Random(thread).randbytes(40_000)
    checkpoint = empty_checkpoint()
    checkpoint |= {"channel_values": {"value": value}, "channel_versions": {"value": "1"}}
    await store.checkpointer().aput(_config(thread), checkpoint, {"step": -1}, {"value": "1"})
    return value


async def load(store, thread):
    saved = await store.checkpointer().aget_tuple(_config(thread))
    return saved.checkpoint["channel_values"]["value"]


async def assert_round_trip(source, **options):
    """What one store saves, another with cold caches loads."""
    thread = uuid4().hex
    async with Stepstore(source, **options) as writer, Stepstore(source, **options) as reader:
        assert await save(writer, thread) == await load(reader, thread)


async def discard(store, thread):
    """Delete a thread and collect its blobs. Returns the plan of the sweep that deletes."""
    await store.checkpointer().adelete_thread(thread)
    await store.gc(grace="0s", apply=True)
    return await store.gc(grace="0s", apply=True)


async def refusal(kind, source, *, secret, **options):
    """The one line with which a store refuses to open. Not even its traceback has the secret."""
    with pytest.raises(kind) as caught:
        async with Stepstore(source, **options):
            pass
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert "\n" not in str(caught.value)
    return str(caught.value)
