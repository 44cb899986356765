"""Runs: their options, their queue, and how they end."""

import asyncio
from uuid import uuid4

import pytest

from tests.server.support import (
    held_run,
    new_thread,
    only_ours,
    status_of,
    until,
    until_at_gate,
    until_status,
    webhook_receiver,
)


async def test_a_background_run_is_listed_joined_and_deleted(api):
    thread = await new_thread(api)
    run = await api.runs.create(thread, "steps", input={"log": ["in"]}, metadata={"why": "test"})
    assert (run["status"], run["multitask_strategy"]) == ("pending", "enqueue")
    assert await api.runs.join(thread, run["run_id"]) == {"log": ["in", "first", "second"]}
    found = await api.runs.get(thread, run["run_id"])
    assert (found["status"], found["metadata"]["why"]) == ("success", "test")
    assert (found["kwargs"]["input"], found["assistant_id"]) == (
        {"log": ["in"]},
        run["assistant_id"],
    )
    with pytest.raises(Exception, match=r"ValueError: It broke\."):
        await api.runs.wait(thread, "steps", input={"fail": True})
    assert await api.runs.list(thread, select=["status"]) == [
        {"status": "error"},
        {"status": "success"},
    ]
    assert [each["run_id"] for each in await api.runs.list(thread, status="success")] == [
        run["run_id"]
    ]
    assert (await api.threads.get_state(thread))["tasks"][0]["error"] == "ValueError('It broke.')"
    assert await status_of(api.runs.cancel(thread, run["run_id"])) == 404
    await api.runs.delete(thread, run["run_id"])
    assert await status_of(api.runs.get(thread, run["run_id"])) == 404


async def test_a_run_needs_its_thread_and_its_assistant(api):
    thread = str(uuid4())
    assert await status_of(api.runs.create(thread, "steps", input={})) == 404
    await api.runs.wait(thread, "steps", input={}, if_not_exists="create")
    assert (await api.threads.get(thread))["metadata"]["graph_id"] == "steps"
    assert await status_of(api.runs.create(thread, "nothing")) == 422
    assert await status_of(api.runs.create(thread, str(uuid4()))) == 404


@pytest.mark.parametrize("on_completion", [None, "keep"])
async def test_a_stateless_run_leaves_a_thread_only_if_asked(api, on_completion):
    made = []
    options = {"on_completion": on_completion, "on_run_created": made.append}
    assert await api.runs.wait(None, "steps", input={}, **options) == {"log": ["first", "second"]}

    async def is_as_asked():
        return len(await api.threads.search(ids=[made[0]["thread_id"]])) == bool(on_completion)

    await until(is_as_asked)


async def test_breakpoints_and_commands(api):
    thread = await new_thread(api)
    assert await api.runs.wait(thread, "steps", input={}, interrupt_after=["first"]) == {
        "log": ["first"]
    }
    assert (await api.threads.get(thread))["status"] == "interrupted"
    assert await api.runs.wait(thread, "steps") == {"log": ["first", "second"]}
    command = {"goto": {"node": "second", "input": {}}, "update": [["log", ["edit"]]]}
    assert (await api.runs.wait(thread, "steps", command=command))["log"][2:] == ["edit", "second"]


@only_ours
async def test_strict_resume_refuses_an_answer_that_nothing_waits_for(api):
    thread = await new_thread(api)
    await api.runs.wait(thread, "asking", input={})
    with pytest.raises(Exception, match="UnknownInterruptError"):
        await api.runs.wait(thread, "asking", command={"resume": {"0" * 32: 1}}, strict_resume=True)
    assert (await api.threads.get_state(thread))["next"] == ["ask"]


async def test_a_node_sees_its_ids_config_context_and_the_store(api, http):
    await api.store.put_item(["notes"], "shared", {"n": 1})
    thread, made = await new_thread(api), []
    config = {"configurable": {"tone": "dry", "unknown": 1}}
    options = {"config": config, "headers": {"x-trace": "t1"}, "on_run_created": made.append}
    seen = (await api.runs.wait(thread, "mirror", input={}, **options))["seen"]
    assert (seen["thread_id"], seen["run_id"], seen["graph_id"]) == (
        thread,
        made[0]["run_id"],
        "mirror",
    )
    assert (seen["context"], seen["item"]) == ({"tone": "dry", "size": 1}, {"n": 1})
    assert (seen["greeting"], seen["x-trace"]) == ("hello", "t1")
    seen = (await api.runs.wait(None, "mirror", input={}, context={"tone": "wry"}))["seen"]
    assert (seen["tone"], seen["context"]["tone"]) == ("wry", "wry")
    assert (await http.get("/hello")).json() == {"hello": "world"}


async def test_a_factory_makes_a_graph_for_each_run_and_read(api):
    thread = await new_thread(api)
    output = await api.runs.wait(thread, "made", input={}, config={"configurable": {"tone": "dry"}})
    assert output == (await api.threads.get_state(thread))["values"]
    assert output == {"log": ["dry", "threads.create_run"]}


async def test_enqueue_keeps_the_order_and_reject_refuses(api, gate):
    thread = (await held_run(api, gate))["thread_id"]
    queued = [await api.runs.create(thread, "steps", input={"log": [n]}) for n in range(3)]
    assert await status_of(api.runs.create(thread, "steps", multitask_strategy="reject")) == 409
    assert len(await api.runs.list(thread, status="pending")) == 3
    await api.runs.cancel(thread, queued[1]["run_id"])
    gate.unlink()
    log = (await api.runs.join(thread, queued[2]["run_id"]))["log"]
    assert log == ["first", "second", 0, "first", "second", 2, "first", "second"]


@pytest.mark.parametrize(("strategy", "kept"), [("interrupt", ["first"]), ("rollback", [])])
async def test_a_run_stops_the_one_before_it(api, gate, strategy, kept):
    run = await held_run(api, gate)
    thread, given = run["thread_id"], {"gate": "", "log": ["next"]}
    output = await api.runs.wait(thread, "steps", input=given, multitask_strategy=strategy)
    assert output["log"] == [*kept, "next", "first", "second"]
    statuses = [each["status"] for each in await api.runs.list(thread)]
    assert statuses == ["success", *(["interrupted"] if kept else [])]


async def test_runs_are_cancelled_singly_and_together(api, gate):
    one, two, three = await asyncio.gather(*(held_run(api, gate) for _ in range(3)))
    await api.runs.cancel(one["thread_id"], one["run_id"], wait=True)
    assert (await api.runs.get(one["thread_id"], one["run_id"]))["status"] == "interrupted"
    assert (await api.runs.join(one["thread_id"], one["run_id"]))["log"] == ["first"]
    await api.runs.cancel(two["thread_id"], two["run_id"], wait=True, action="rollback")
    assert await status_of(api.runs.get(two["thread_id"], two["run_id"])) == 404
    assert await api.threads.get_history(two["thread_id"]) == []
    await api.runs.cancel_many(thread_id=three["thread_id"], run_ids=[three["run_id"]])
    await until_status(api, three, "interrupted")


@pytest.mark.parametrize(("mode", "status"), [("cancel", "interrupted"), ("continue", "success")])
async def test_a_caller_who_leaves_cancels_only_if_it_said_so(api, http, gate, mode, status):
    thread = await new_thread(api)
    body = {"assistant_id": "steps", "input": {"gate": str(gate)}, "on_disconnect": mode}
    async with http.stream("POST", f"/threads/{thread}/runs/stream", json=body):
        await until_at_gate(api, thread)
    (run,) = await api.runs.list(thread)
    if mode == "continue":
        gate.unlink()
    await until_status(api, run, status)


async def test_a_delayed_run_waits_and_can_be_cancelled(api):
    thread = await new_thread(api)
    late = await api.runs.create(thread, "steps", input={"log": ["late"]}, after_seconds=3600)
    assert (await api.threads.get(thread))["status"] == "busy"
    assert (await api.runs.list(thread))[0]["kwargs"]["input"] == {"log": ["late"]}
    assert await status_of(api.runs.create(thread, "steps", multitask_strategy="reject")) == 409
    await api.runs.cancel(thread, late["run_id"])
    await until_status(api, late, "interrupted")
    soon = await api.runs.create(thread, "steps", input={}, after_seconds=1)
    assert (await api.runs.get(thread, soon["run_id"]))["status"] == "pending"
    assert await api.runs.join(thread, soon["run_id"]) == {"log": ["first", "second"]}


async def test_a_webhook_gets_the_run_and_its_values(api):
    with webhook_receiver() as (hook, received):
        run = await api.runs.create(await new_thread(api), "steps", input={}, webhook=hook)
        ((_, headers, body),) = await until(lambda: asyncio.sleep(0, received))
    assert (body["run_id"], body["status"]) == (run["run_id"], "success")
    assert (body["values"], headers["x-hook"]) == ({"log": ["first", "second"]}, "signed")


@only_ours
async def test_a_webhook_is_tried_again_but_not_redirected(api, plain_server):
    with webhook_receiver(503, 307) as (hook, received):
        await api.runs.create(None, "steps", input={"fail": True}, webhook=hook)
        await asyncio.to_thread(plain_server.command.wait_for, "is given up")
        assert [path for path, _, _ in received] == ["/hook", "/hook"]
        assert received[1][2]["error"] == {"error": "ValueError", "message": "It broke."}
        unlisted = hook.replace("127.0.0.1", "localhost")
        for other in (unlisted, unlisted.replace("//", "//127.0.0.1@"), "/hook"):
            assert await status_of(api.runs.create(None, "steps", webhook=other)) == 422
