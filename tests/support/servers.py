import asyncio
import json
import os
import socket
import subprocess
import time
from uuid import uuid4

import asyncpg
from google.protobuf.duration_pb2 import Duration
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from stepstore.local import programs

_bound_but_not_listening = socket.socket()
_bound_but_not_listening.bind(("127.0.0.1", 0))
CLOSED_ADDRESS = "{}:{}".format(*_bound_but_not_listening.getsockname())
"""A port that this process holds, so every connection to it is refused."""


def isolate_environment():
    """Drop the settings that name anyone's own servers. boto can then reach only a closed port."""
    foreign = ("AWS_", "STEPSTORE_", "STEPLEDGER_", "TEMPORAL_", "LANGSMITH_", "LANGCHAIN_")
    for name in list(os.environ):
        if name.startswith(foreign):
            del os.environ[name]
    os.environ |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{CLOSED_ADDRESS}",
    }


def with_database(url, name):
    return f"{url.rpartition('/')[0]}/{name}"


class Sql:
    """Queries as a user's own tools would, on a connection that stepstore knows nothing of."""

    def __init__(self, url):
        self.url = url

    async def __call__(self, query, *args):
        connection = await asyncpg.connect(self.url)
        try:
            await connection.set_type_codec(
                "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
            )
            return [dict(row) for row in await connection.fetch(query, *args)]
        finally:
            await connection.close()

    async def column(self, query, *args):
        return [next(iter(row.values())) for row in await self(query, *args)]

    async def value(self, query, *args):
        (only,) = await self.column(query, *args)
        return only

    def dump(self, *options):
        pg_dump = programs.install(programs.POSTGRES) / "pg_dump"
        return subprocess.run([pg_dump, *options, self.url], capture_output=True, check=True).stdout


def appears_in(dump, text):
    """As text, or in the hex that pg_dump writes for bytes."""
    return text.encode() in dump or text.encode().hex().encode() in dump


def bucket_contents(s3, bucket):
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
    return {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


async def eventually(check, seconds=60):
    """The first truthy result of an async function."""
    deadline = time.monotonic() + seconds
    while not (result := await check()):
        assert time.monotonic() < deadline, f"{check} never held"
        await asyncio.sleep(0.05)
    return result


async def query_at_rest(handle, name):
    """Query a workflow once it has no task or activity under way.

    With the workflow cache off, each query replays the whole history.
    """

    async def is_at_rest():
        described = (await handle.describe()).raw_description
        return not (described.HasField("pending_workflow_task") or described.pending_activities)

    await eventually(is_at_rest)
    return await handle.query(name)


async def create_namespace(address, name=None, **options):
    name = name or f"test-{uuid4().hex[:12]}"
    service = (await Client.connect(address)).workflow_service
    await service.register_namespace(
        api.RegisterNamespaceRequest(
            namespace=name, workflow_execution_retention_period=Duration(seconds=86400), **options
        )
    )

    async def usable():
        try:
            return await service.count_workflow_executions(
                api.CountWorkflowExecutionsRequest(namespace=name)
            )
        except RPCError:
            return None

    await eventually(usable)
    return name


async def delete_run(client, workflow_id, run_id):
    """Delete a run, and wait until Temporal neither describes nor lists it."""
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
    await client.workflow_service.delete_workflow_execution(
        api.DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
    )

    async def gone():
        try:
            await client.get_workflow_handle(workflow_id, run_id=run_id).describe()
        except RPCError as error:
            listed = await client.count_workflows(f"RunId = '{run_id}'")
            return error.status == RPCStatusCode.NOT_FOUND and not listed.count
        return False

    await eventually(gone, 120)
