"""One store, with a codec in one namespace and none in another."""

import pytest

from stepstore.errors import ConfigurationError
from stepstore.storage_driver.claims import Claim
from stepstore.web import create_app
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING
from tests.support.payloads import get, put, text_payload
from tests.support.servers import create_namespace


async def test_a_rewrite_leaves_a_plain_namespace_plain(store, open_store):
    payloads = [text_payload(prose(0, 9000)), text_payload(prose(0, 9000) + "more")]
    base, leaner = [await put(store, payload) for payload in payloads]
    rewriter = (await open_store(data_converter=ENCRYPTING))._new_rewriter()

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
