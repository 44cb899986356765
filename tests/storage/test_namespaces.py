"""One store, with a codec in one namespace and none in another."""

import inspect

import pytest

from stepstore.errors import ConfigurationError
from stepstore.storage_driver.claims import Claim
from stepstore.web import create_app
from tests.retention.support import talk
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING
from tests.support.payloads import get, put, text_payload
from tests.support.servers import create_namespace


async def test_a_rewrite_leaves_a_plain_namespace_plain(store, open_store):
    payloads = [text_payload(prose(0, 9000)), text_payload(prose(0, 9000) + "more")]
    base, leaner = [await put(store, payload) for payload in payloads]
    rewriter = (await open_store(data_converter=ENCRYPTING))._parts.new_rewriter()

    ids = [Claim.from_data(claim.claim_data).blob for claim in (base, leaner)]
    await rewriter.save(await rewriter.without(ids[1], {ids[0]}))

    worker = await open_store()
    assert await get(worker, leaner) == payloads[1]
    assert await put(worker, text_payload("still allowed"))


async def test_the_viewer_needs_a_token_if_any_namespace_has_a_codec(store, client, connect, stack):
    other = await create_namespace(stack.temporal_address)
    await connect(store, namespace=other, data_converter=ENCRYPTING)

    assert store.namespace == client.namespace
    with pytest.raises(ConfigurationError, match="needs a token"):
        create_app(store)


async def test_an_empty_name_never_stands_for_the_default_namespace(store, database_url):
    """It finds the methods by their signatures, so that a new one is covered too."""
    await talk(store, "1")
    required = {"older_than": "0s", "number": 1, "source_url": database_url}
    refused = set()
    for owner in (store, store.history):
        for name, method in inspect.getmembers(owner, inspect.ismethod):
            parameters = inspect.signature(method).parameters
            if name.startswith("_") or "namespace" not in parameters:
                continue
            needed = [
                p for p in parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD
            ]
            given = {p.name: required.get(p.name, "1") for p in needed}
            with pytest.raises(ConfigurationError, match="namespace is empty"):
                called = method(**given, namespace="")
                await (anext(called) if inspect.isasyncgen(called) else called)
            refused.add(name)
    assert refused >= {"erase", "hold", "release", "prune", "checkpointer", "steps", "stream"}
