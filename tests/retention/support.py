"""Ways to put claims and checkpoints in place, and to read them back with nothing cached."""

import re
from uuid import uuid4

import temporalio.api.workflowservice.v1 as api
from google.protobuf import json_format
from langgraph.checkpoint.base import empty_checkpoint
from temporalio.api.common.v1 import Payload, Payloads, WorkflowType
from temporalio.api.sdk.v1 import ExternalStorageReference
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.converter import StorageDriverClaim

from tests.support import payloads
from tests.support.agents import chat, chat_graph
from tests.support.servers import eventually


async def put(store, text, workflow_id="scope", namespace=None):
    """Store text as the SDK would, and return its claim."""
    payload = Payload(data=text.encode())
    claim = await payloads.put(store, payload, workflow_id, namespace or store.namespace)
    return dict(claim.claim_data)


async def get(store, claim):
    return (await payloads.get(store, StorageDriverClaim(claim))).data.decode()


def reference(claim):
    message = ExternalStorageReference(driver_name="stepstore", claim_data=claim)
    metadata = {"encoding": b"json/protobuf", "messageType": message.DESCRIPTOR.full_name.encode()}
    return Payload(metadata=metadata, data=json_format.MessageToJson(message).encode())


def claims_in(message):
    """Found in the raw bytes, so that a fault in gc's own scanner cannot hide one."""
    found = re.findall(rb'"claimData":\s*\{(.*?)\}', message.SerializeToString(), re.DOTALL)
    return [dict(re.findall(r'"(\w+)":\s*"(\w+)"', fields.decode())) for fields in found]


async def start_holding(client, workflow_id, payload, *, close=True):
    """A run that no worker serves, with this as its input. Returns its id once it is listed."""
    started = await client.workflow_service.start_workflow_execution(
        api.StartWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_id=workflow_id,
            workflow_type=WorkflowType(name="Holder"),
            task_queue=TaskQueue(name="nobody"),
            input=Payloads(payloads=[payload]),
            request_id=uuid4().hex,
        )
    )
    if close:
        await client.get_workflow_handle(workflow_id, run_id=started.run_id).terminate()
    await listed(client, started.run_id)
    return started.run_id


async def listed(client, run_id):
    async def check():
        return (await client.count_workflows(f"RunId = '{run_id}'")).count

    await eventually(check)


async def save(store, thread, text, parent=None, **options):
    """Add a checkpoint to a thread, and return its config."""
    saver, checkpoint = store.checkpointer(**options), empty_checkpoint()
    versions = {"text": f"{checkpoint['id']}"}
    checkpoint |= {"channel_values": {"text": text}, "channel_versions": versions}
    config = parent or {"configurable": {"thread_id": thread, "checkpoint_ns": ""}}
    return await saver.aput(config, checkpoint, {"source": "update", "step": 0}, versions)


async def talk(store, thread, **options):
    """Run a graph outside Temporal, which leaves a step as well as checkpoints."""
    app = chat_graph().compile(checkpointer=store.checkpointer(**options))
    await app.ainvoke(chat(1, 50).input, {"configurable": {"thread_id": thread}})


async def saved(store, thread, **options):
    """The text of each of a thread's checkpoints, oldest first."""
    found = store.checkpointer(**options).alist({"configurable": {"thread_id": thread}})
    return [each.checkpoint["channel_values"]["text"] async for each in found][::-1]


async def backdate(sql):
    for table, columns in {
        "_session": ["active_at", "loaded_at"],
        "_checkpoint": ["written_at"],
        "_attempt": ["started_at", "ended_at"],
        "_run": ["started_at", "closed_at"],
    }.items():
        changes = ", ".join(f"{column} = {column} - interval '100 days'" for column in columns)
        await sql(f"UPDATE stepstore.{table} SET {changes}")


async def sweep(store, times=3, **options):
    plans = [await store.gc(grace="0s", apply=True, **options) for _ in range(times)]
    assert not any(plan.failures for plan in plans)
    return sum(plan.deleted.count for plan in plans)


async def blob_ids(sql):
    return {blob.hex for blob in await sql.column("SELECT id FROM stepstore._blob")}


async def session_ids(sql):
    return sorted(await sql.column("SELECT session_id FROM stepstore.sessions"))
