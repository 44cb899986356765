"""The routes of threads and their states."""

from typing import Any

from stepstore.server import bodies, shapes
from stepstore.server.responses import EVENTS, LongResponse, no_content
from stepstore.server.routes.asked import Asked, Table, page_response
from stepstore.server.states import Thread

_STATE_FIELDS = list(shapes.empty_state(None))


async def create(asked: Asked) -> Any:
    body = await asked.body(bodies.ThreadCreate)
    return await _shown(asked, await asked.services.threads.create(asked.caller, body))


async def get(asked: Asked) -> Any:
    return await _shown(asked, await _thread(asked))


async def update(asked: Asked) -> Any:
    id, body = asked.id("thread_id"), await asked.body(bodies.ThreadUpdate)
    thread = await asked.services.threads.update(asked.caller, id, body.metadata)
    if "return=minimal" in asked.request.headers.get("prefer", ""):
        return no_content()
    return await _shown(asked, thread)


async def delete(asked: Asked) -> Any:
    row = (await _thread(asked, "delete")).row
    await asked.services.threads.delete(row.id, row.session)
    return no_content()


async def copy(asked: Asked) -> Any:
    return await _shown(
        asked, await asked.services.threads.copy(asked.caller, asked.id("thread_id"))
    )


async def search(asked: Asked) -> Any:
    threads, body = asked.services.threads, await asked.body(bodies.ThreadSearch)
    found = await threads.search(asked.caller, body)
    shown = await threads.shown(asked.caller, found[: body.limit], body.select, body.extract)
    return page_response(shown, body, len(found))


async def count(asked: Asked) -> Any:
    return await asked.services.threads.count(asked.caller, await asked.body(bodies.ThreadCount))


async def get_state(asked: Asked) -> Any:
    if asked.request.method == "POST":
        wanted = await asked.body(bodies.StateRead)
    else:
        wanted = asked.query(bodies.StateRead)
        wanted.checkpoint_id = asked.request.path_params.get("checkpoint_id")
    shapes.check_select(wanted.select, _STATE_FIELDS)
    state = await asked.services.states.get(asked.caller, await _thread(asked), wanted)
    return shapes.selected(state, wanted.select)


async def update_state(asked: Asked) -> Any:
    body, thread = await asked.body(bodies.StateUpdate), await _thread(asked, "update")
    updated = await asked.services.states.update(asked.caller, thread, body)
    await asked.services.threads.touch(thread)
    return updated


async def history(asked: Asked) -> Any:
    is_posted = asked.request.method == "POST"
    wanted = await asked.body(bodies.History) if is_posted else asked.query(bodies.History)
    shapes.check_select(wanted.select, _STATE_FIELDS)
    states = await asked.services.states.history(asked.caller, await _thread(asked), wanted)
    return [shapes.selected(state, wanted.select) for state in states]


async def stream(asked: Asked) -> Any:
    streams, wanted, thread = (
        asked.services.streams,
        asked.query(bodies.ThreadStream),
        await _thread(asked),
    )
    modes = wanted.stream_mode or wanted.stream_modes or ["run_modes"]
    start = await streams.start_of(thread, asked.last_event_id)
    again = f"/threads/{thread.row.id}/stream?" + "&".join(f"stream_mode={each}" for each in modes)
    events = streams.of_thread(asked.caller, thread, modes, start)
    return LongResponse(events, EVENTS, {"Location": again}, asked.closing)


async def _thread(asked: Asked, action: str = "read") -> Thread:
    return await asked.services.threads.get(asked.caller, asked.id("thread_id"), action)


async def _shown(asked: Asked, thread: Thread) -> Any:
    return (await asked.services.threads.shown(asked.caller, [thread]))[0]


ROUTES: Table = [
    ("POST", "/threads", create),
    ("POST", "/threads/search", search),
    ("POST", "/threads/count", count),
    ("GET", "/threads/{thread_id}", get),
    ("PATCH", "/threads/{thread_id}", update),
    ("DELETE", "/threads/{thread_id}", delete),
    ("POST", "/threads/{thread_id}/copy", copy),
    ("GET", "/threads/{thread_id}/state", get_state),
    ("POST", "/threads/{thread_id}/state", update_state),
    ("POST", "/threads/{thread_id}/state/checkpoint", get_state),
    ("GET", "/threads/{thread_id}/state/{checkpoint_id}", get_state),
    ("GET", "/threads/{thread_id}/history", history),
    ("POST", "/threads/{thread_id}/history", history),
    ("GET", "/threads/{thread_id}/stream", stream),
]
