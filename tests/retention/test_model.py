"""Random work, cut short by crashes, against a model of what must still be readable."""

import random
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar

import pytest

from stepstore import Stepstore
from stepstore.database.pool import Connection
from stepstore.errors import NotFoundError, RefusedError
from stepstore.storage_driver.s3 import S3Bodies
from tests.retention.support import blob_ids, get, put, reference, save, saved, start_holding, sweep
from tests.support.agents import prose
from tests.support.servers import delete_run

THREADS = ["thread-a", "thread-b", "thread-c"]
WORKFLOWS = ["flow-a", "flow-b"]
# Versions of two documents, so that contents repeat and depend on each other.
TEXTS = [prose(document, 6000 + 1500 * version) for document in "xy" for version in range(4)]


class Crash(Exception):
    pass


class Lifespan:
    """Counts down to a process's crash. After it every step fails, so nothing is cleaned up."""

    def __init__(self, steps):
        self.steps = steps

    def step(self):
        self.steps -= 1
        if self.steps < 0:
            raise Crash


life = ContextVar("life", default=None)


@pytest.fixture
def mortal(monkeypatch):
    """Lets a process die before or after any statement, commit, upload or deletion."""

    def wrap(owner, name):
        call = getattr(owner, name)

        async def dying(*args):
            if current := life.get():
                current.step()
            result = await call(*args)
            if current:
                current.step()
            return result

        monkeypatch.setattr(owner, name, dying)

    for name in ("send", "script"):
        wrap(Connection, name)
    for name in ("put", "delete"):
        wrap(S3Bodies, name)


class World:
    def __init__(self, seed, client, sql, settings, cold):
        self.cold = cold
        """A store that caches nothing and never crashes."""
        self.random = random.Random(seed)
        self.client, self.sql, self.settings = client, sql, settings
        self.threads = {name: [] for name in THREADS}
        self.heads = {}
        self.held = set()
        self.runs = {}
        """The claim and text that each (workflow id, run id) holds."""
        self.processes = {}
        self.lengths = {}
        self.seen = Counter()

    def open(self):
        return Stepstore(self.sql.url, **self.settings)

    async def attempt(self, role, name, work):
        """Returns whether the process lived, and its result."""
        if role not in self.processes:
            self.processes[role] = self.open()
            await self.processes[role].open()
        doomed = name in self.lengths and self.random.random() < 0.35
        steps = self.random.randint(0, self.lengths[name]) if doomed else 10**6
        token = life.set(current := Lifespan(steps))
        try:
            result = await work(self.processes[role])
        except Crash:
            life.set(None)
            await self.processes.pop(role).close()
            await self.sql("UPDATE stepstore._lease SET expires_at = now() - interval '1 second'")
            self.seen["crashes"] += 1
            return False, None
        finally:
            life.reset(token)
        self.lengths[name] = max(self.lengths.get(name, 0), steps - current.steps)
        return True, result

    def writer(self):
        return self.random.choice(["writer", "other writer"])

    async def store(self):
        name, text = self.random.choice(WORKFLOWS), self.random.choice(TEXTS)
        lived, claim = await self.attempt(self.writer(), "store", lambda s: put(s, text, name))
        if lived and self.random.random() < 0.6:
            if self.random.random() < 0.3:  # One sweep may pass before Temporal has the claim.
                await self.gc()
            self.runs[name, await start_holding(self.client, name, reference(claim))] = claim, text

    async def checkpoint(self):
        name, text = self.random.choice(THREADS), self.random.choice(TEXTS)
        lived, head = await self.attempt(
            self.writer(), "checkpoint", lambda s: save(s, name, text, self.heads.get(name))
        )
        if lived:
            self.heads[name] = head
        await self.settle(lived, {name: [*self.threads[name], text]})

    async def expire(self):
        if self.runs:
            run = self.random.choice(list(self.runs))
            await delete_run(self.client, *run)
            del self.runs[run]

    async def gc(self):
        lived, deleted = await self.attempt(
            "sweeper", "gc", lambda s: sweep(s, 1, client=self.client)
        )
        self.seen["deleted"] += deleted if lived else 0

    async def prune(self):
        keep = self.random.choice([None, 1, 2])
        lived, _ = await self.attempt(
            "sweeper",
            "prune",
            lambda s: s.prune(older_than="0s", keep_checkpoints=keep, apply=True),
        )
        free = [name for name in THREADS if name not in self.held]
        await self.settle(lived, {n: self.threads[n][-keep:] if keep else [] for n in free})

    async def erase(self):
        name = self.random.choice(THREADS + WORKFLOWS)
        needed = name in self.held or any(name == workflow for workflow, _ in self.runs)
        try:
            lived, _ = await self.attempt(
                "sweeper", "erase", lambda s: s.erase(name, self.client, apply=True)
            )
        except RefusedError:
            assert needed
        except NotFoundError:
            assert not needed and not self.threads.get(name)
        else:
            assert not (lived and needed)
            if name in THREADS and not needed:
                await self.settle(lived, {name: []})

    async def hold(self):
        name = self.random.choice(THREADS)
        if self.threads[name]:
            await (self.cold.release(name) if name in self.held else self.cold.hold(name))
            self.held ^= {name}

    async def read(self):
        """Read through a writer's caches, which may be stale."""
        if store := self.processes.get(self.writer()):
            await self.check(store)

    async def settle(self, lived, intended):
        """After a crash, each thread has changed entirely or not at all."""
        for name, texts in intended.items():
            if not lived and await saved(self.cold, name) != texts:
                continue
            self.threads[name] = texts
            if not texts:
                self.heads.pop(name, None)

    async def check(self, store):
        for name, texts in self.threads.items():
            assert await saved(store, name) == texts, name
        for claim, text in self.runs.values():
            assert await get(store, claim) == text


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_needed_is_ever_missing(
    seed, client, store, open_store, sql, in_s3, objects, mortal
):
    await store.gc()  # Waits until the client has recorded its cluster.
    settings = in_s3 | {"s3_threshold": 1000}
    world = World(seed, client, sql, settings, await open_store(**settings, cache_size=0))
    weights = {"store": 5, "checkpoint": 6, "gc": 7, "read": 2, "prune": 2, "erase": 2, "hold": 1}
    weights["expire"] = 1
    try:
        for action in world.random.choices(list(weights), list(weights.values()), k=60):
            await getattr(world, action)()
            await world.check(world.cold)
    finally:
        for process in world.processes.values():
            await process.close()
    assert world.seen["crashes"] and world.seen["deleted"]

    # Whatever the crashes left behind can still be collected.
    async with world.open() as last:
        assert (await last.verify(client, deep=True)).ok
        for name in world.held:
            await last.release(name)
        await last.prune(older_than="0s", apply=True)
        for name in WORKFLOWS:
            with suppress(NotFoundError):
                await last.erase(name, client, delete_workflows=True, apply=True)
        await sweep(last, client=client)
    assert (await blob_ids(sql), objects()) == (set(), {})
