"""The viewer's routes. Each reads its parameters, asks for what it shows, and renders that."""

import asyncio
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from stepstore._util.json_text import to_json
from stepstore.history.reads import SESSION_STATUSES
from stepstore.history.records import Run, Session, Spend, Step
from stepstore.sessions.labels import DEFAULT_KEYS
from stepstore.store import Stepstore
from stepstore.web import charts, parameters, rendering, session_page
from stepstore.web.errors import status_and_message
from stepstore.web.filters import Filters
from stepstore.web.session_page import Overview, SessionPage
from stepstore.web.step_page import StepPage

SESSIONS_PER_PAGE = 25
STEPS_PER_PAGE = 200
_RANGES = {"1h": "Hour", "24h": "Day", "7d": "Week", "30d": "30 days", "all": "All time"}
_USUAL_RANGE = "7d"


_STATIC = ("style.css", "icon.svg", "live.js", "signed-in.js", "total.js")


class Pages:
    def __init__(self, store: Stepstore, temporal_ui: str | None, *, has_token: bool) -> None:
        self._store = store
        self._history = store.history
        self._temporal_ui = temporal_ui and temporal_ui.rstrip("/")
        self._has_token = has_token
        self._templates = rendering.templates()
        self._steps = StepPage(store)

    def routes(self) -> list[Route]:
        return [
            Route("/", self.sessions),
            Route("/total", self.total),
            Route("/signed-in", _signed_in),
            Route("/session", self.session),
            Route("/version", self.version),
            Route("/message", self.message),
            Route("/step", self.step),
            Route("/value", self.value),
            Route("/charts", self.charts),
            *(Route(f"/{name}", _static) for name in _STATIC),
        ]

    async def sessions(self, request: Request) -> Response:
        history, filters = self._history, Filters.of(request, _labels(request))
        page = parameters.number(request, "page", 1)
        found = await history.sessions(
            **filters.arguments, limit=SESSIONS_PER_PAGE + 1, offset=(page - 1) * SESSIONS_PER_PAGE
        )
        more, search = len(found) > SESSIONS_PER_PAGE, filters.typed["q"]
        total = None
        if page == 1 and not more:
            total = len(found), sum(map(rendering.spend_of, found), Spend())
        elif filters.are_set and not (filters.ask_about_steps or filters.since or filters.until):
            total = await filters.total(history)
        return await self._render(
            request,
            "sessions",
            sessions=found[:SESSIONS_PER_PAGE],
            filters=filters,
            total=total,
            currency=await history.currency(),
            only_ids_searched=search and not await history.searches_messages(),
            awaits_backfill=search and await history.awaits_backfill(),
            **_suggestions(found),
            page=page,
            more=more,
        )

    async def total(self, request: Request) -> Response:
        """The list asks for this once it is shown, where the total may take long."""
        total = await Filters.of(request, _labels(request)).total(self._history)
        return await self._render(
            request, "total", total=total, currency=await self._history.currency()
        )

    async def session(self, request: Request) -> Response:
        history, name = self._history, parameters.session_id(request)
        page, start = (parameters.optional_number(request, each) for each in ("page", "from"))
        given = parameters.texts(request, "q", "end")
        overview = await Overview.read(history, name)
        if given["end"]:
            page = _page_of(overview.steps)
            start = max(overview.messages - session_page.MESSAGES_PER_PAGE, 0) + 1
        reader = SessionPage(history, await history.page_reads(name), overview, given["q"])
        messages = await reader.messages(start)
        # Unless it is told otherwise, the timeline begins where the conversation does.
        numbers = (each.step_number for each in messages.messages if messages.start > 1)
        page = page or _page_of(next(filter(None, numbers), 1))
        offset = (page - 1) * STEPS_PER_PAGE
        steps = await history.steps(name, limit=STEPS_PER_PAGE + 1, offset=offset)
        steps, more = steps[:STEPS_PER_PAGE], len(steps) > STEPS_PER_PAGE
        return await self._render(
            request,
            "session",
            session=overview.session,
            overview=overview,
            currency=await history.currency(),
            search=given["q"],
            messages=messages,
            per_page=session_page.MESSAGES_PER_PAGE,
            **await reader.panels(messages, steps, is_first=page == 1, is_last=not more),
            page=page,
            more=more,
        )

    async def version(self, request: Request) -> Response:
        """An open session page asks for this, and loads itself again when the answer changes."""
        overview = await Overview.read(self._history, parameters.session_id(request))
        return PlainTextResponse(overview.version)

    async def message(self, request: Request) -> Response:
        name, position = parameters.session_id(request), parameters.number(request, "n")
        for found in await self._history.messages(name, limit=1, offset=position - 1):
            return await _download(f"message-{position}", found.value)
        raise HTTPException(404, f"The session has no message {position}.")

    async def step(self, request: Request) -> Response:
        step = await self._step(request)
        return await self._render(
            request,
            "step",
            step=step,
            currency=await self._history.currency(),
            **await self._steps.read(step),
            page=_page_of(step.number),
        )

    async def value(self, request: Request) -> Response:
        name, readers = request.query_params.get("part", ""), self._steps.readers
        if name not in readers:
            raise HTTPException(400, f"`part` is one of {', '.join(readers)}.")
        step = await self._step(request)
        return await _download(f"step-{step.number}-{name}", await readers[name](step))

    async def charts(self, request: Request) -> Response:
        given = parameters.texts(request, "range", "since", "until", "by")
        has_dates = given["since"] or given["until"]
        given["range"] = "" if has_dates else given["range"] or _USUAL_RANGE
        start = given["since"] or ("" if given["range"] == "all" else given["range"])
        # A label with no value names the key to sum by.
        labels = [each for each in _labels(request) if "=" in each]
        given["by"] = next((each for each in _labels(request) if "=" not in each), given["by"])
        filters = Filters.of(request, labels, since=start)
        recent = await self._history.sessions(limit=10)
        keys = sorted({key for each in recent for key in each.labels})
        by = given["by"] or next(iter(keys), DEFAULT_KEYS[0])
        totals, drawn = await charts.read(self._history, filters, by)
        return await self._render(
            request,
            "charts",
            charts=drawn,
            totals=totals,
            filters=filters,
            given=given,
            ranges=_RANGES,
            by=by,
            label_keys=keys,
            **_suggestions(recent),
        )

    async def problem(self, request: Request, error: Exception) -> Response:
        status, message = status_and_message(error)
        title = HTTPStatus(status).phrase
        response = await self._render(request, "problem", title=title, message=message)
        response.status_code = status
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    async def _step(self, request: Request) -> Step:
        """Links name a step by its key, since its number changes when an earlier one arrives."""
        which = request.query_params.get("step") or parameters.number(request, "n")
        return await self._history.step(parameters.session_id(request), which)

    def _run_url(self, run: Run | Step) -> str | None:
        if not (self._temporal_ui and run.workflow_id and run.run_id):
            return None
        namespace, workflow = (
            quote(name, safe="", errors="replace") for name in (run.namespace, run.workflow_id)
        )
        return (
            f"{self._temporal_ui}/namespaces/{namespace}/workflows/{workflow}/{run.run_id}/history"
        )

    async def _render(self, request: Request, name: str, **values: Any) -> Response:
        page = await asyncio.to_thread(
            self._templates.get_template(f"{name}.html").render,
            url=rendering.urls(request),
            run_url=self._run_url,
            namespace=self._store.namespace,
            has_token=self._has_token,
            current_page=name,
            **values,
        )
        return HTMLResponse(page)


def _labels(request: Request) -> list[str]:
    return [each for each in request.query_params.getlist("label") if each.strip()]


def _suggestions(sessions: list[Session]) -> dict[str, Any]:
    """What the filters' fields offer."""
    return {
        "statuses": SESSION_STATUSES,
        "graphs": sorted({graph for each in sessions for graph in each.graphs}),
        "labels": sorted({f"{k}={v}" for each in sessions for k, v in each.labels.items()}),
    }


def _page_of(step_number: int) -> int:
    return max(step_number - 1, 0) // STEPS_PER_PAGE + 1


async def _signed_in(request: Request) -> Response:
    """An open page asks for this, and is refused once its sign-in has ended."""
    return Response(status_code=204)


async def _download(name: str, value: Any) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.json"'}
    return Response(await asyncio.to_thread(to_json, value), 200, headers, "application/json")


async def _static(request: Request) -> Response:
    return rendering.static_file(request.scope["path"].rpartition("/")[2])
