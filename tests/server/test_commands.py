"""The commands as processes, which are killed, drained and reloaded."""

import asyncio
import shutil
from contextlib import ExitStack

import pytest

from tests.server.support import APP, Command, data_of, held_run, new_thread, sdk, until_at_gate
from tests.support.commands import stepstore_command
from tests.support.proxy import TcpProxy


@pytest.fixture
def start(database_url, namespace):
    with ExitStack() as running:
        environment = {"STEPSTORE_DATABASE_URL": database_url}
        yield lambda *arguments: running.enter_context(Command(arguments, environment))


def port_of(url):
    return int(url.rpartition(":")[2])


async def test_a_stream_and_a_queue_outlive_an_api_and_a_worker(start, gate):
    apis = [start("api", APP, "--port", 0, "--no-worker") for _ in range(2)]
    doomed = start("worker", "--graphs", APP / "langgraph.json")
    async with (
        TcpProxy(port_of(apis[0].url)) as balancer,
        sdk(f"http://127.0.0.1:{balancer.port}") as api,
    ):
        thread = await new_thread(api)
        stream = api.runs.stream(thread, "steps", input={"gate": str(gate)}, stream_mode="updates")
        parts = [await anext(stream), await anext(stream)]
        queued = [await api.runs.create(thread, "steps", input={"log": [n]}) for n in range(3)]
        start("worker", "--graphs", APP / "langgraph.json").wait_for("Serving")
        balancer.target = port_of(apis[1].url)
        for each in (apis[0], doomed):
            each.process.kill()
            each.process.wait()
        gate.unlink()
        parts += [part async for part in stream]
        assert [part.event for part in parts] == ["metadata", "updates", "updates", "end"]
        assert [list(each) for each in data_of(parts, "updates")] == [["first"], ["second"]]
        turn = ["first", "second"]
        log = (await api.runs.join(thread, queued[-1]["run_id"]))["log"]
        assert log == [*turn, 0, *turn, 1, *turn, 2, *turn]


async def test_dev_reloads_under_a_run_and_drains(start, gate, tmp_path):
    folder = shutil.copytree(APP, tmp_path / "app")
    source = (folder / "served_graphs.py").read_text()
    dev = start("dev", folder, "--port", 0)
    async with sdk(dev.url) as api:
        assert dev.wait_for(r"Viewer: +http")
        run = await held_run(api, gate)
        (folder / "served_graphs.py").write_text("def broken(")
        dev.wait_for("SyntaxError[^$]*still being served")
        (folder / "served_graphs.py").write_text(source.replace('["first"]', '["changed"]'))
        dev.wait_for("Reloaded")
        gate.unlink()
    async with sdk(dev.url) as api:
        assert (await api.runs.join(run["thread_id"], run["run_id"]))["log"] == ["first", "second"]
        gate.touch()
        thread = await new_thread(api)
        body = {"input": {"gate": str(gate)}, "on_disconnect": "cancel"}
        waiting = asyncio.create_task(api.runs.wait(thread, "steps", **body))
        await until_at_gate(api, thread)
        dev.process.terminate()
        dev.wait_for("Stopping[^$]*Stopping")
        gate.unlink()
        assert (await waiting)["log"] == ["changed", "second"]
    assert await asyncio.to_thread(dev.process.wait) == 0
    assert "Traceback" not in dev.log


async def test_the_api_does_not_start_where_others_could_reach_it_unguarded(database_url):
    refused = await stepstore_command(database_url, "api", APP, "--host", "0.0.0.0")
    assert (refused.code, "needs a token" in refused.err) == (1, True)


@pytest.mark.parametrize("command", [("api", APP, "--port", "0"), ("worker", "--graphs", APP)])
async def test_a_missing_namespace_is_named_before_anything_starts(
    database_url, namespace, command
):
    refused = await stepstore_command(database_url, *command, "-n", "absent")
    assert (refused.code, "Traceback" in refused.err) == (1, False)
    assert "Temporal has no namespace 'absent'" in refused.err
