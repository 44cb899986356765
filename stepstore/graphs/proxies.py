"""A graph's Store and its node cache, as workflow code has to reach them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from langgraph.cache.base import BaseCache
from langgraph.store.base import BaseStore, Item, Op, Result, SearchItem

from stepstore.errors import ConfigurationError
from stepstore.graphs.blocking import current_wait
from stepstore.graphs.outbox import Outbox


class StoreProxy(BaseStore):
    def __init__(self, store: BaseStore, outbox: Outbox, on_use: Callable[[], None]) -> None:
        self._store = store
        self._on_use = on_use
        self._outbox = outbox
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        self._on_use()
        asked = list(ops)

        async def ask() -> Any:
            return _flatten(await self._store.abatch(asked))

        answers: list[Result] = _restore(await self._outbox.outside(ask, "The Store's answer"))
        return answers

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        if not (wait := current_wait()):
            raise ConfigurationError(
                "Async code in a workflow must use the Store's async methods, such as `aget`."
            )
        answers: list[Result] = wait(lambda: self.abatch(ops))
        return answers


def _flatten(found: Any) -> Any:
    if isinstance(found, Item):
        scored = {"score": found.score} if isinstance(found, SearchItem) else {}
        return {name: getattr(found, name) for name in Item.__slots__} | scored
    return [_flatten(each) for each in found] if isinstance(found, list) else found


def _restore(found: Any) -> Any:
    if isinstance(found, dict):
        return SearchItem(**found) if "score" in found else Item(**found)
    return [_restore(each) for each in found] if isinstance(found, list) else found


class CacheProxy:
    """The two methods that a loop calls."""

    def __init__(self, cache: BaseCache[Any], outbox: Outbox) -> None:
        self._cache = cache
        self._outbox = outbox

    async def aget(self, keys: Sequence[Any]) -> dict[Any, Any]:
        # By position, since a key made by pickling need not be the same on replay.
        async def ask() -> list[tuple[int, Any]]:
            found = await self._cache.aget(keys)
            return [(at, list(found[key])) for at, key in enumerate(keys) if key in found]

        hits = await self._outbox.outside(ask, "A cached result")
        return {keys[at]: [tuple(write) for write in writes] for at, writes in hits}

    async def aset(self, pairs: Mapping[Any, Any]) -> None:
        await self._outbox.outside(lambda: self._cache.aset(pairs), "The cache's answer")
