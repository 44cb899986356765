"""Workflows of a user's own, which run in Temporal's sandbox."""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import stepstore
    from tests.graphs.probe import Probe
    from tests.graphs.scripts import SCRIPTS


@workflow.defn
class Follow:
    """Runs a pattern's script, and returns the notes."""

    @workflow.run
    async def run(self, name: str, thread: str) -> list[str]:
        return await Probe(stepstore.graph(name), thread).follow(SCRIPTS[name])


@workflow.defn
class Script:
    """Runs any async function that a test has put in SCRIPTS."""

    @workflow.run
    async def run(self, name: str):
        return await SCRIPTS[name]()
