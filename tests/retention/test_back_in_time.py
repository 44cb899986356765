"""After Temporal is restored, a run that gc has read can have other events under the same ids."""

import shutil
from unittest.mock import patch

import temporalio.api.workflowservice.v1 as api
from temporalio.api.common.v1 import Payload, Payloads, WorkflowExecution
from temporalio.client import Client

from stepstore._util.temporal import Namespace
from stepstore.local import LocalStack
from tests.retention.support import blob_ids, put, reference, start_holding, sweep
from tests.support.servers import eventually

NOTHING = Payload(data=b"no claim")
# How many signals each run gets and whether it then closes: before the restore, and after it.
COURSES = {
    "open, as long": ((2, False), (2, False)),
    "open, shorter": ((3, False), (1, False)),
    "open, longer": ((2, False), (4, False)),
    "open, then closed": ((2, False), (1, True)),
    "closed, as long": ((1, True), (1, True)),
    "closed, then open": ((1, True), (2, False)),
    "listed as before": ((1, True), (2, False)),
}


async def take_course(client, workflow_id, first, signals, closes):
    for payload in [first, *[NOTHING] * (signals - 1)]:
        await client.workflow_service.signal_workflow_execution(
            api.SignalWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id=workflow_id),
                signal_name="note",
                input=Payloads(payloads=[payload]),
            )
        )
    if closes:
        await client.get_workflow_handle(workflow_id).terminate()


async def listed_as_closed(client, count):
    async def check():
        return (await client.count_workflows("ExecutionStatus = 'Terminated'")).count == count

    await eventually(check)


async def test_no_claim_of_the_new_history_is_missed(store, sql, tmp_path, monkeypatch):
    with LocalStack(tmp_path / "stack", usual_ports=False) as private:

        async def restart(source, target):
            private.temporal.stop()
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target)
            private.start_temporal()
            return await Client.connect(private.temporal_address)

        private.start_temporal()
        client = await Client.connect(private.temporal_address)
        for name in COURSES:
            await start_holding(client, name, reference(await put(store, name)), close=False)
        client = await restart(private.home / "temporal", tmp_path / "backup")
        for name, (before, _) in COURSES.items():
            await take_course(client, name, NOTHING, *before)
        await listed_as_closed(client, 3)
        assert (await store.gc(client)).histories_read == len(COURSES)
        stale = await anext(client.list_workflows("WorkflowId = 'listed as before'"))
        runs = Namespace.runs

        async def partly_stale(self, query=""):
            async for page in runs(self, query):
                yield [stale.raw_info if i.execution.workflow_id == stale.id else i for i in page]

        monkeypatch.setattr(Namespace, "runs", partly_stale)

        client = await restart(tmp_path / "backup", private.home / "temporal")
        claims = {name: await put(store, f"later {name}", name) for name in COURSES}
        for name, (_, after) in COURSES.items():
            await take_course(client, name, reference(claims[name]), *after)
        await listed_as_closed(client, 2)
        await put(store, "garbage")
        # An open workflow's young blobs are spared anyway, which would hide a missing mark.
        await sql("UPDATE stepstore._blob SET stored_at = stored_at - interval '1 day'")

        assert await sweep(store, client=client) == 1
        assert {claim["blob"] for claim in claims.values()} <= await blob_ids(sql)

        with patch.object(Namespace, "call", autospec=True, side_effect=Namespace.call) as call:
            assert (await store.gc(client)).histories_read == 0
        sent = [argument for each in call.call_args_list for argument in each.args]
        asked = [request.execution.workflow_id for request in sent if hasattr(request, "execution")]
        assert sorted(asked) == sorted(name for name, (_, after) in COURSES.items() if not after[1])
