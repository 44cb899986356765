"""The routes of runs.

A `Location` has no prefix, since clients put it after their own base URL.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from stepstore.api_rows.records import ApiRun
from stepstore.errors import NotFoundError, RefusedError
from stepstore.graph_runs.records import RunRow
from stepstore.server import bodies, run_control
from stepstore.server.responses import EVENTS, JSON, LongResponse, json_response, no_content
from stepstore.server.routes.asked import Asked, Table
from stepstore.server.runs import Created
from stepstore.server.streams import Followed


async def create(asked: Asked) -> Any:
    body, created = await _create(asked)
    given = body.model_dump(include={"input", "command", "context"})
    shown = run_control.shown(created.run, created.document, given)
    return json_response(shown, headers={"Content-Location": _path_of(created.run)})


async def stream(asked: Asked) -> Any:
    body, created = await _create(asked)
    cancels = body.on_disconnect == "cancel"
    return _events(asked, created.run, created.document, created.row, cancels, is_own=True)


async def wait(asked: Asked) -> Any:
    body, created = await _create(asked, has_readers=False)
    return _result(asked, created.run, created.row, body.on_disconnect == "cancel", is_own=True)


async def join(asked: Asked) -> Any:
    cancels = asked.query(bodies.RunJoin).cancel_on_disconnect
    return _result(asked, await _to_join(asked, cancels), None, cancels)


async def join_stream(asked: Asked) -> Any:
    wanted, services = asked.query(bodies.RunJoin), asked.services
    run = await _to_join(asked, wanted.cancel_on_disconnect)
    document, row = (
        await services.control.document_of(run),
        await services.backend.remote.queue.get(run.id),
    )
    return _events(asked, run, document, row, wanted.cancel_on_disconnect, modes=wanted.stream_mode)


async def of_thread(asked: Asked) -> Any:
    control, wanted = asked.services.control, asked.query(bodies.RunList)
    runs = await control.of_thread(asked.caller, asked.id("thread_id"), wanted)
    return await control.shown(runs, wanted.select)


async def get(asked: Asked) -> Any:
    return (await asked.services.control.shown([await _run(asked)]))[0]


async def cancel(asked: Asked) -> Any:
    control, wanted = asked.services.control, asked.query(bodies.Cancel)
    run = await _run(asked, "update", action=wanted.action)
    if run.has_ended:
        raise NotFoundError(f"Run {run.id} has ended, so there is nothing to cancel.")
    await control.cancel(run, wanted.action)
    if wanted.wait:
        await control.until_ended(run.session, run.id)
    return no_content()


async def cancel_many(asked: Asked) -> Any:
    body, action = await asked.body(bodies.CancelMany), asked.query(bodies.Cancel).action
    await asked.services.control.cancel_many(asked.caller, body, action)
    return no_content()


async def delete(asked: Asked) -> Any:
    await asked.services.control.delete(await _run(asked, "delete"))
    return no_content()


async def _create(asked: Asked, *, has_readers: bool = True) -> tuple[bodies.RunCreate, Created]:
    thread, body = asked.thread_if_any, await asked.body(bodies.RunCreate)
    create = partial(asked.services.runs.create, asked.caller, thread, body, asked.request.headers)
    return body, await create(has_readers=has_readers)


async def _run(asked: Asked, kind: str = "read", /, **more: Any) -> ApiRun:
    ids = asked.id("thread_id"), asked.id("run_id")
    return await asked.services.control.get(asked.caller, *ids, kind, **more)


async def _to_join(asked: Asked, cancels: bool) -> ApiRun:
    if cancels:
        await _run(asked, "update", action="interrupt")
    return await _run(asked)


def _path_of(run: ApiRun) -> str:
    return f"/threads/{run.thread}/runs/{run.id}"


def _events(
    asked: Asked,
    run: ApiRun,
    document: dict[str, Any],
    row: RunRow | None,
    cancels: bool,
    *,
    modes: Sequence[str] = (),
    is_own: bool = False,
) -> LongResponse:
    followed = Followed(run.id, run.thread, run.session, run.graph, document["kwargs"], row)
    last_id = "" if is_own else asked.last_event_id
    events = asked.services.streams.of_run(asked.caller, followed, modes, last_id)
    again = "/stream" + "".join(
        f"{'&' if at else '?'}stream_mode={m}" for at, m in enumerate(modes)
    )
    return _response(asked, run, events, EVENTS, again, cancels, is_own)


def _result(
    asked: Asked, run: ApiRun, row: RunRow | None, cancels: bool, *, is_own: bool = False
) -> LongResponse:
    async def body() -> AsyncGenerator[bytes, None]:
        control = asked.services.control
        ended = await control.until_ended(run.session, run.id, row)
        yield await control.result(asked.caller, run.thread, ended)

    return _response(asked, run, body(), JSON, "/join", cancels, is_own)


def _response(
    asked: Asked,
    run: ApiRun,
    body: AsyncGenerator[bytes, None],
    media_type: str,
    again: str,
    cancels: bool,
    is_own: bool,
) -> LongResponse:
    """A temporary thread goes as soon as the run's own caller has had all of the answer."""

    async def delete_thread() -> None:
        with suppress(RefusedError):
            await asked.services.threads.delete(run.thread, run.session)

    async def cancel_run() -> None:
        await asked.services.control.cancel(run, "interrupt")

    is_last_reader = is_own and "delete" in run.chores and "webhook" not in run.chores
    return LongResponse(
        body,
        media_type,
        {"Content-Location": _path_of(run), "Location": _path_of(run) + again},
        asked.closing,
        if_left=cancel_run if cancels else None,
        afterwards=delete_thread if is_last_reader else None,
    )


ROUTES: Table = [
    ("POST", "/threads/{thread_id}/runs/stream", stream),
    ("POST", "/threads/{thread_id}/runs/wait", wait),
    ("POST", "/threads/{thread_id}/runs", create),
    ("GET", "/threads/{thread_id}/runs", of_thread),
    ("GET", "/threads/{thread_id}/runs/{run_id}", get),
    ("DELETE", "/threads/{thread_id}/runs/{run_id}", delete),
    ("GET", "/threads/{thread_id}/runs/{run_id}/join", join),
    ("GET", "/threads/{thread_id}/runs/{run_id}/stream", join_stream),
    ("POST", "/threads/{thread_id}/runs/{run_id}/cancel", cancel),
    ("POST", "/runs/stream", stream),
    ("POST", "/runs/wait", wait),
    ("POST", "/runs", create),
    ("POST", "/runs/cancel", cancel_many),
]
