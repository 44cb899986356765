"""Retention in a namespace that is mostly other workflows, and that has a rate limit."""

import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError

from benchmarks.lab import Lab
from benchmarks.report import table
from stepstore import Stepstore
from stepstore._util.temporal import Namespace
from stepstore.local import LocalStack
from tests.retention.support import put, talk

_LIMIT = 40
_OTHER_RATE = 15


async def neighbours(lab: Lab) -> None:
    """calls to Temporal beside 300 open and 300 closed workflows, under a limit of 40 a second"""
    with tempfile.TemporaryDirectory() as home, LocalStack(Path(home), usual_ports=False) as own:
        own.temporal.stop_seconds = 0
        own.start_temporal()
        client = await Client.connect(own.temporal_address)
        for number in range(2 * lab.scaled(300)):
            run = await client.start_workflow("Other", id=str(number), task_queue="nobody")
            if number % 2:
                await run.terminate()
        await asyncio.sleep(2)  # For visibility to catch up.
        own.temporal.stop()
        own.temporal.settings.append(f"frontend.namespaceRPS={_LIMIT}")
        own.start_temporal()
        async with lab.arena("stepstore") as arena, Stepstore(arena.url) as store:
            client = await Client.connect(own.temporal_address, plugins=[store.plugin()])
            await put(store, uuid4().hex * 200)
            await talk(store, "thread")
            jobs = {
                "gc": lambda: store.gc(apply=True),
                "gc again": lambda: store.gc(apply=True),
                "verify": store.verify,
                "erase, the plan": lambda: store.erase("thread"),
                "reconcile": store.reconcile,
                "reconcile again": store.reconcile,
            }
            rows = [[name, *await _beside_a_caller(client, job)] for name, job in jobs.items()]
    table("Beside other workflows", ["Job", "Calls", "Seconds", "Other calls", "Refused"], rows)


async def _beside_a_caller(client: Client, job) -> list:
    outcomes: Counter[str] = Counter()
    request = DescribeWorkflowExecutionRequest(namespace="default", execution={"workflow_id": "0"})

    async def call_steadily() -> None:
        while True:
            try:
                await client.workflow_service.describe_workflow_execution(request, retry=False)
            except RPCError:
                outcomes["refused"] += 1
            outcomes["made"] += 1
            await asyncio.sleep(1 / _OTHER_RATE)

    caller, began = asyncio.create_task(call_steadily()), time.perf_counter()
    with patch.object(Namespace, "call", autospec=True, side_effect=Namespace.call) as call:
        await job()
    caller.cancel()
    return [
        call.call_count,
        round(time.perf_counter() - began, 1),
        outcomes["made"],
        outcomes["refused"],
    ]
