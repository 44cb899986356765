"""A worker for the turns that `store.remote` asks for."""

from contextlib import AsyncExitStack
from importlib import import_module

from temporalio.worker import Worker

from benchmarks import contenders
from benchmarks.jobs import protocol


async def main(contender: str, url: str, name: str, data: object, agent: str, per: str) -> dict:
    async with AsyncExitStack() as cleanup:
        client, store = await contenders.connect(cleanup, contender, url, name, None, {})
        graphs = store.graphs({"agent": import_module(agent).agent}, activity_per=per)
        async with Worker(client, task_queue=name, plugins=[graphs]):
            idle = protocol.memory()
            protocol.ready()
            await protocol.told_to_stop()
    return {"idle_memory": idle}


if __name__ == "__main__":
    protocol.serve(main)
