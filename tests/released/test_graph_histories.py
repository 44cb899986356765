"""The histories that each release's `store.graphs` recorded still replay, from release 0.3 on."""

from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from stepstore.graph_runs.payloads import MAGIC, GraphPayload
from stepstore.graphs.workflow import remote_workflow
from tests.graphs.workflows import Follow
from tests.released.samples import read_sample
from tests.released.write_graph_histories import MOST_EVENTS, RECORDED, recorded_graphs
from tests.support.payloads import payloads_in

_SAMPLES = sorted(
    path.name.removesuffix(".json.gz") for path in Path(__file__).parent.glob("graphs-*.json.gz")
)


def histories_in(sample):
    return [WorkflowHistory.from_json(*each) for each in read_sample(sample)]


def type_of(history):
    return history.events[0].workflow_execution_started_event_attributes.workflow_type.name


async def replay(store, histories, **options):
    async def each():
        for history in histories:
            yield history

    plugins = [store.plugin(), store.graphs(recorded_graphs())]
    replayer = Replayer(workflows=[Follow], plugins=plugins, debug_mode=True)
    return await replayer.replay_workflows(each(), **options)


@pytest.mark.parametrize("sample", [each for each in _SAMPLES if each != "graphs-0.2"])
async def test_recorded_histories_replay(store, sample, monkeypatch):
    assert remote_workflow._MOST_EVENTS == 4000, "Long runs replay this, so a change needs a patch."
    monkeypatch.setattr(remote_workflow, "_MOST_EVENTS", MOST_EVENTS)
    histories = histories_in(sample)
    assert len(histories) > 2 * len(RECORDED)
    ends = {each.events[-1].WhichOneof("attributes") for each in histories}
    assert "workflow_execution_continued_as_new_event_attributes" in ends
    await replay(store, histories)


async def test_a_workflow_that_called_a_graph_under_0_2_is_told_the_way_out(store):
    own = [each for each in histories_in("graphs-0.2") if type_of(each) == "Follow"]
    failures = (await replay(store, own, raise_on_replay_failure=False)).replay_failures
    assert len(failures) == len(RECORDED)
    assert [each for each in failures.values() if "under release 0.2" not in str(each)] == []


@pytest.mark.parametrize("sample", _SAMPLES)
async def test_every_recorded_payload_can_be_shown(sample):
    async def any_blobs(ids):
        return dict.fromkeys(ids, b"null\0")

    events = (event for history in histories_in(sample) for event in history.events)
    found = [each.data for event in events for each in payloads_in(event)]
    payloads = [GraphPayload.unpack(data) for data in found if data.startswith(MAGIC)]
    assert {each.kind for each in payloads} >= {"request", "input", "result", "answer"}
    for each in payloads:
        await each.readable(any_blobs)
