"""A graph sees the same thread under WorkflowSaver as under InMemorySaver."""

import pytest
from temporalio.langgraph import LangGraphPlugin
from temporalio.worker import Replayer

from tests.checkpoints import scenarios
from tests.checkpoints.workflows import Scenario, thread
from tests.support.agents import serving

FINAL = {
    "interrupts": {"log": ["inside I", "left L", "right R"]},
    "subgraph": {"log": ["count 0", "again 1", "left yes"]},
    "send": {"log": [0, 1, 4, 9, "count 4"]},
    "fork": {"log": ["count 0", "edited", "again 2"]},
    "functional": 212,
}


@pytest.mark.parametrize("cached_workflows", [100, 0], ids=["cache on", "cache off"])
@pytest.mark.parametrize("name", scenarios.SCRIPTS)
async def test_every_checkpoint_is_equal(store, client, sql, name, cached_workflows):
    async def run(stored, cache):
        async with serving(
            client,
            workflows=[Scenario],
            langgraph=scenarios.plugin_options(),
            max_cached_workflows=cache,
            workflow_failure_exception_types=[Exception],
        ) as queue:
            return await client.execute_workflow(
                Scenario.run, args=[name, stored], id=str(stored), task_queue=queue
            )

    expected, found = await run(False, 100), await run(True, cached_workflows)
    assert scenarios.without_ids(found["history"]) == scenarios.without_ids(expected["history"])
    assert scenarios.without_ids(found) == scenarios.without_ids(expected)
    assert len(found["history"]) > 2
    if name in FINAL:
        assert found["history"][-1]["values"] == FINAL[name]
    outside = await scenarios.checkpoints_of(store.checkpointer(), thread("True"))
    assert outside == found["checkpoints"]

    history = await client.get_workflow_handle("True").fetch_history()
    scheduled = [
        e for e in history.events if e.HasField("activity_task_scheduled_event_attributes")
    ]
    steps = await store.history.steps("True")
    assert len([step for step in steps if step.kind == "activity"]) == len(scheduled)
    in_workflow = {"forget_oldest", "ask_inside", "run_child", "count_again", "total"}
    assert {step.node for step in steps if step.kind == "workflow"} <= in_workflow

    before = await sql("SELECT * FROM stepstore._checkpoint ORDER BY ref")
    langgraph = LangGraphPlugin(
        **scenarios.plugin_options(),
        default_activity_options={"start_to_close_timeout": scenarios.MINUTE},
    )
    replayer = Replayer(
        workflows=[Scenario], namespace=client.namespace, plugins=[store.plugin(), langgraph]
    )
    await replayer.replay_workflow(history)
    assert await sql("SELECT * FROM stepstore._checkpoint ORDER BY ref") == before
