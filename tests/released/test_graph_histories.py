"""The histories that each release's `store.graphs` recorded still replay."""

import gzip
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from tests.graphs.workflows import Follow
from tests.released.write_graph_histories import RECORDED, recorded_graphs


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("graphs-*.json.gz")))
async def test_recorded_histories_replay(store, path):
    recorded = json.loads(gzip.decompress(path.read_bytes()))
    assert len(recorded) > 2 * len(RECORDED)

    async def histories():
        for workflow_id, history in recorded:
            yield WorkflowHistory.from_json(workflow_id, history)

    plugins = [store.plugin(), store.graphs(recorded_graphs())]
    await Replayer(workflows=[Follow], plugins=plugins, debug_mode=True).replay_workflows(
        histories()
    )
