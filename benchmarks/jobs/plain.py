"""The graph with a checkpointer and no Temporal."""

import time
from contextlib import AsyncExitStack

from benchmarks import graph, workloads
from benchmarks.jobs import protocol


async def main(
    contender: str, url: str, name: str, data: str, workload: str, steps: int, shape: str = "dicts"
) -> dict:
    graph.script += workloads.messages(workload, steps, data)
    async with AsyncExitStack() as cleanup:
        if contender == "postgres-saver":
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

            saver = await cleanup.enter_async_context(AsyncPostgresSaver.from_conn_string(url))
        else:
            from stepstore import Stepstore

            saver = (await cleanup.enter_async_context(Stepstore(url))).checkpointer()
        app = graph.build(shape).compile(checkpointer=saver)
        config = graph.CONFIG | {"configurable": {"thread_id": name}}
        protocol.ready()
        began = time.perf_counter()
        await app.ainvoke(graph.start(shape, None, steps), config)
        seconds = time.perf_counter() - began
        if graph.texts((await app.aget_state(config)).values) != graph.texts(
            {"messages": graph.script}
        ):
            raise SystemExit("The checkpointer returned the wrong state.")
    return {"seconds": seconds}


if __name__ == "__main__":
    protocol.serve(main)
