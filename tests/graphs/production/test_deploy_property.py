"""Random graphs, changed at random points. The oracle is plain LangGraph, stopped and resumed."""

import copy
import itertools
import operator
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from tests.graphs.production.support import Gate, soon, thread
from tests.graphs.support import collect
from tests.support.agents import prose

SEEDS = [1]
GRAPHS = 10
"""For each seed. They share their workers."""
DEPLOYS = 3
KEYS = ["first", "second", "third"]
INPUT = {"log": [], **{key: prose(key, 6000) for key in KEYS}}


@dataclass
class Stage:
    """One superstep: nodes side by side, or one subgraph."""

    id: int
    names: list[str]
    writes: str | None = None
    inner: list["Stage"] = field(default_factory=list)


@dataclass
class Version:
    number: int
    keys: list[str]
    stages: list[Stage]
    stop: Stage | None = None
    """The worker is stopped while the nodes of this stage run."""


def leaves(stages):
    return [leaf for stage in stages for leaf in (leaves(stage.inner) or [stage])]


def levels(stages):
    return [stages, *(level for stage in stages if stage.inner for level in levels(stage.inner))]


class Generator:
    def __init__(self, seed):
        self.random, self.ids = Random(seed), itertools.count()

    def names(self, level, count):
        """Few enough that subgraphs share them."""
        taken = {name for stage in level for name in stage.names}
        free = (name for number in itertools.count() if (name := f"node{number}") not in taken)
        return self.random.sample(list(itertools.islice(free, 3)), count)

    def insert(self, level, depth):
        kind = self.random.choice(["node", "node", "parallel", *["subgraph"] * depth])
        stage = Stage(next(self.ids), self.names(level, 2 if kind == "parallel" else 1))
        if kind == "node":
            stage.writes = self.random.choice([None, *KEYS])
        for _ in range(self.random.randint(1, 2) if kind == "subgraph" else 0):
            self.insert(stage.inner, depth - 1)
        level.insert(self.random.randint(0, len(level)), stage)

    def change(self, version):
        """Anything but the nodes that are running, and the subgraphs around them."""
        level = self.random.choice(levels(version.stages))
        stage = self.random.choice(level)
        kind = self.random.choice(["add", "add", "rename", "remove", "reorder"])
        if kind == "add" or version.stop in leaves([stage]):
            self.insert(level, 1)
        elif kind == "rename":
            stage.names = self.names(level, len(stage.names))
        elif kind == "remove" and len(level) > 1:
            level.remove(stage)
        else:
            self.random.shuffle(version.keys)

    def versions(self):
        version, made = Version(0, list(KEYS), []), []
        for _ in range(4):
            self.insert(version.stages, 2)
        for _ in range(DEPLOYS):
            ahead = leaves(version.stages)
            ahead = ahead[ahead.index(version.stop) if version.stop else 0 :]
            version.stop = self.random.choice(ahead[:4])
            made.append(copy.deepcopy(version))
            version.number += 1
            for _ in range(self.random.randint(1, 4)):
                self.change(version)
        version.stop = None
        return [*made, version]


def build(version, stop, finished):
    fields = {**dict.fromkeys(version.keys, str), "log": Annotated[list, operator.add]}
    schema = TypedDict("State", fields)

    def node(stage, name):
        label = f"{name} of stage {stage.id} in version {version.number}"

        async def run(state):
            if stage == version.stop:
                await stop()
            finished[label] += 1
            seen = [zlib.crc32(state[key].encode()) for key in KEYS]
            written = {stage.writes: prose(label, 6000)} if stage.writes else {}
            return {"log": [[label, len(state["log"]), *seen]], **written}

        return run

    def graph(stages):
        builder, previous = StateGraph(schema), [START]
        for stage in stages:
            for name in stage.names:
                action = graph(stage.inner).compile() if stage.inner else node(stage, name)
                builder.add_node(name, action)
                for source in previous:
                    builder.add_edge(source, name)
            previous = stage.names
        return builder

    return graph(version.stages)


async def supersteps(app, config):
    return [(each.values, each.next) for each in await collect(app.aget_state_history(config))]


async def in_plain_langgraph(versions):
    async def stop():
        raise InterruptedError

    saver, finished = InMemorySaver(), Counter()
    for version in versions:
        app = build(version, stop, finished).compile(checkpointer=saver)
        with suppress(InterruptedError):
            state = await app.ainvoke(
                None if version.number else INPUT, thread(), durability="sync"
            )
    return finished, state, await supersteps(app, thread())


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_deploy_is_a_resume_on_the_new_graph(backend, seed):
    cases = {f"{seed}-{n}": Generator(f"{seed}-{n}").versions() for n in range(GRAPHS)}
    finished = {name: Counter() for name in cases}
    calls = {name: backend.call(INPUT, thread(name), name=name) for name in cases}

    def worker(number, gate):
        graphs = {name: build(cases[name][number], gate.wait, finished[name]) for name in cases}
        return backend.worker(**graphs)

    for number in range(DEPLOYS):
        async with worker(number, gate := Gate()):
            await gate.reached(sum(len(each[number].stop.names) for each in cases.values()))
    async with worker(DEPLOYS, Gate()):
        for name, versions in cases.items():
            state = await soon(calls[name])
            history = await supersteps(backend.remote(name), thread(name))
            assert (finished[name], state, history) == await in_plain_langgraph(versions), name
