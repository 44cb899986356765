"""The routes of crons."""

from typing import Any

from stepstore.server import bodies, shapes
from stepstore.server.crons import FIELDS
from stepstore.server.reading import checked, json_of
from stepstore.server.responses import no_content
from stepstore.server.routes.asked import Asked, Table, page_response


async def create(asked: Asked) -> Any:
    crons, body = asked.services.crons, await asked.body(bodies.CronCreate)
    return await crons.shown(await crons.create(asked.caller, asked.thread_if_any, body))


async def get(asked: Asked) -> Any:
    crons = asked.services.crons
    return await crons.shown(await crons.get(asked.caller, asked.id("cron_id")))


async def update(asked: Asked) -> Any:
    crons, given = asked.services.crons, await json_of(asked.request)
    body = checked(bodies.CronUpdate, given)
    # Only here does a null say something: that the cron has no end.
    end = {"end_time": body.end_time} if "end_time" in given else {}
    changes = body.model_dump(exclude_unset=True) | end
    return await crons.shown(await crons.update(asked.caller, asked.id("cron_id"), changes))


async def delete(asked: Asked) -> Any:
    await asked.services.crons.delete(asked.caller, asked.id("cron_id"))
    return no_content()


async def search(asked: Asked) -> Any:
    crons, body = asked.services.crons, await asked.body(bodies.CronSearch)
    shapes.check_select(body.select, FIELDS)
    found = await crons.search(asked.caller, body)
    shown = [await crons.shown(row, body.select) for row in found[: body.limit]]
    return page_response(shown, body, len(found))


async def count(asked: Asked) -> Any:
    return await asked.services.crons.count(asked.caller, await asked.body(bodies.CronCount))


ROUTES: Table = [
    ("POST", "/runs/crons", create),
    ("POST", "/threads/{thread_id}/runs/crons", create),
    ("POST", "/runs/crons/search", search),
    ("POST", "/runs/crons/count", count),
    ("GET", "/runs/crons/{cron_id}", get),
    ("PATCH", "/runs/crons/{cron_id}", update),
    ("DELETE", "/runs/crons/{cron_id}", delete),
]
