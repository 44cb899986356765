"""A turn is one trace, in a mock of LangSmith or Langfuse."""

import asyncio
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.graphs.patterns.parts import EMPTY
from tests.graphs.production import traced
from tests.graphs.production.support import soon, thread

PLACES = pytest.mark.parametrize(
    ("activity_per", "queues"),
    [("node", ["graphs"]), ("run", ["graphs"]), ("node", ["graphs", "far"])],
    ids=["node", "run", "node-on-two-workers"],
)


async def trace_a_turn(backend, tracer, queues, environment, **config):
    async with AsyncExitStack() as stack:
        starting = [
            backend.process(
                traced.graph, tracer, *queues[1:], task_queue=queue, environment=environment
            )
            for queue in queues
        ]
        workers = await asyncio.gather(*map(stack.enter_async_context, starting))
        await soon(backend.call(EMPTY, thread(**config)))
        for worker in workers:  # A tracer sends the rest when its process exits.
            worker.terminate()
        assert await soon(asyncio.gather(*(each.wait() for each in workers))) == [0] * len(queues)


def assert_is_one_tree(spans):
    """Each span is a name and its parent's id, by its own id."""
    parents = {name: spans[parent][0] if parent else None for name, parent in spans.values()}
    assert len(parents) == len(spans), "Something is traced twice."
    assert parents == {
        "app": None,
        **dict.fromkeys(["plan", "inner", "review"], "app"),
        "subgraph": "inner",
        "write": "subgraph",
        "Model": "write",
    }


@PLACES
async def test_langsmith_gets_one_trace_with_the_callers_run_id(backend, queues):
    runs, run_id = {}, uuid4()

    async def receive(request):
        if request.path == "/runs/batch":
            batch = await request.json()
            for run in [*batch.get("post", []), *batch.get("patch", [])]:
                runs.setdefault(run["id"], {}).update({k: v for k, v in run.items() if v})
        limits = {"size_limit": 100, "size_limit_bytes": None, "scale_up_nthreads_limit": 1}
        limits |= {"scale_up_qsize_trigger": 1000, "scale_down_nempty_trigger": 4}
        return web.json_response(
            {"batch_ingest_config": {"use_multipart_endpoint": False, **limits}}
        )

    async with RawTestServer(receive, host="127.0.0.1") as server:
        environment = {
            "LANGSMITH_TRACING": "true",
            "LANGSMITH_ENDPOINT": f"http://127.0.0.1:{server.port}",
            "LANGSMITH_API_KEY": "test",
        }
        await trace_a_turn(backend, "langsmith", queues, environment, run_id=run_id)
    assert {run["trace_id"] for run in runs.values()} == {str(run_id)}
    assert_is_one_tree({id: (run["name"], run.get("parent_run_id")) for id, run in runs.items()})
    assert [run["name"] for run in runs.values() if "end_time" not in run or "error" in run] == []
    assert runs[str(run_id)]["outputs"]["log"][-1] == "review"


@PLACES
async def test_langfuse_gets_one_trace(backend, queues):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    spans = []

    async def receive(request):
        if request.path.endswith("/traces"):
            for resource in ExportTraceServiceRequest.FromString(
                await request.read()
            ).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    async with RawTestServer(receive, host="127.0.0.1") as server:
        environment = {
            "LANGFUSE_BASE_URL": f"http://127.0.0.1:{server.port}",
            "LANGFUSE_PUBLIC_KEY": "public",
            "LANGFUSE_SECRET_KEY": "secret",
        }
        await trace_a_turn(backend, "langfuse", queues, environment)
    assert len({span.trace_id for span in spans}) == 1
    assert_is_one_tree({span.span_id: (span.name, span.parent_span_id) for span in spans})
