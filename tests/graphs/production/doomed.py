"""Graphs for workers that are stopped, freeze or die."""

import asyncio
import os
import signal
from datetime import timedelta
from pathlib import Path

from temporalio.common import RetryPolicy

from tests.graphs.patterns.parts import chain, says
from tests.graphs.production.support import QUICKLY_MISSED


def with_a_subagent(think, has_returned=lambda: None):
    """A turn's last entry is all that the subagent remembers."""

    def answer(state):
        think(state["log"][-1])
        return {"log": [f"{state['log'][-1]} done"]}

    subagent = chain(answer=answer).compile(checkpointer=True)

    def delegate(state, writer):
        asked = state["log"][-1]
        try:
            memory = subagent.invoke({"log": [asked]}, durability="sync")["log"]
        finally:
            writer(f"{asked} in {os.getpid()}")
            has_returned()
        return {"log": [memory]}

    return chain(delegate=delegate)


ON_NODES_QUEUE = {**QUICKLY_MISSED, "task_queue": "nodes"}
"""A frozen worker would also hold a workflow task for its whole timeout."""


def freezing(marker):
    def freeze(asked):
        os.kill(os.getpid(), signal.SIGSTOP)

    return with_a_subagent(freeze, Path(marker).touch), ON_NODES_QUEUE


def napping(journal):
    async def nap(state):
        with Path(journal).open("a") as file:
            print("nap", file=file)
        await asyncio.sleep(1)
        return {"log": ["nap"]}

    return chain(inner=chain(nap=nap, last=says("last")).compile()), {}


def dying(journal, dies_in=None):
    def node(name):
        def run(state):
            with Path(journal).open("a") as file:
                print(name, file=file)
            if name == dies_in:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"log": [name]}

        return run

    policy = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2)
    graph = chain(**{name: node(name) for name in "abcde"})
    return graph, {**QUICKLY_MISSED, "retry_policy": policy}
