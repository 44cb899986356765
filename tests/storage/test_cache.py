from uuid import uuid4

import pytest

from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.chains import Blob, DiffChain


@pytest.mark.parametrize(("capacity", "stays"), [(100_000, True), (50_000, False)])
def test_a_retired_version_stays_only_while_the_cache_is_under_half_full(capacity, stays):
    cache = BlobCache(capacity)
    base, retired, head = [Blob(DiffChain(uuid4(), 10_000), bytes(10_000)) for _ in range(3)]
    for blob in (base, retired, head):
        cache.add(blob)

    cache.demote([retired.chain])

    assert cache.peek(retired.chain.id) == (retired if stays else None)
    assert (cache.peek(base.chain.id), cache.peek(head.chain.id)) == (base, head)
