"""The viewer's pages. The list and the session page read only the sessions that they show."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from stepstore._util.json_text import to_json
from stepstore._util.text import unescape_id
from stepstore.errors import StepstoreError
from stepstore.history.reads import SESSION_STATUSES
from stepstore.history.records import Run, Step
from stepstore.sessions.labels import DEFAULT_KEYS, parse_labels
from stepstore.store import Stepstore
from stepstore.web import charts, parameters, rendering, session_page
from stepstore.web.errors import status_and_message
from stepstore.web.outline import Node, outline

SESSIONS_PER_PAGE = 25
STEPS_PER_PAGE = 200
_RANGES = {"1h": "Hour", "24h": "Day", "7d": "Week", "30d": "30 days", "all": "All time"}
_USUAL_RANGE = "7d"


@dataclass(frozen=True, slots=True)
class Part:
    """One of a step's values, or why it cannot be read."""

    value: Node | None
    problem: str | None = None


class Pages:
    def __init__(self, store: Stepstore, temporal_ui: str | None, *, has_token: bool) -> None:
        self._store = store
        self._history = store.history
        self._temporal_ui = temporal_ui and temporal_ui.rstrip("/")
        self._has_token = has_token
        self._templates = rendering.templates()
        self._readers: dict[str, Callable[[Step], Awaitable[Any]]] = {
            "error": self._history.error,
            "interrupts": self._history.interrupts,
            "delta": self._history.delta,
            "input": self._history.input,
            "state": store.state_at,
        }

    def routes(self) -> list[Route]:
        return [
            Route("/", self.sessions),
            Route("/session", self.session),
            Route("/version", self.version),
            Route("/message", self.message),
            Route("/step", self.step),
            Route("/value", self.value),
            Route("/charts", self.charts),
            *(Route(f"/{name}", _static) for name in ("style.css", "icon.svg", "live.js")),
        ]

    async def sessions(self, request: Request) -> Response:
        filters = parameters.texts(request, "q", "status", "graph", "since", "until", "failed")
        labels = [each for each in request.query_params.getlist("label") if each.strip()]
        since, until = parameters.time_range(filters["since"], filters["until"])
        page = parameters.number(request, "page", 1)
        found = await self._history.sessions(
            search=unescape_id(filters["q"]),
            labels=parse_labels(labels),
            since=since,
            until=until,
            status=filters["status"],
            graph=filters["graph"],
            has_failed_step=bool(filters["failed"]),
            limit=SESSIONS_PER_PAGE + 1,
            offset=(page - 1) * SESSIONS_PER_PAGE,
        )
        return await self._render(
            request,
            "sessions",
            sessions=found[:SESSIONS_PER_PAGE],
            filters={**filters, "label": labels},
            only_ids_searched=filters["q"] and not await self._history.searches_messages(),
            awaits_backfill=filters["q"] and await self._history.awaits_backfill(),
            statuses=SESSION_STATUSES,
            graphs=sorted({graph for session in found for graph in session.graphs}),
            labels=sorted({f"{k}={v}" for session in found for k, v in session.labels.items()}),
            page=page,
            more=len(found) > SESSIONS_PER_PAGE,
        )

    async def session(self, request: Request) -> Response:
        history, name = self._history, parameters.session_id(request)
        page, start = parameters.number(request, "page", 1), parameters.number(request, "from", 1)
        given = parameters.texts(request, "q", "end")
        # These two are read first, so that a change while the rest is read alters the version.
        session, (total, all_steps) = await history.session(name), await history.counts(name)
        if given["end"]:
            page = max(all_steps - 1, 0) // STEPS_PER_PAGE + 1
            start = max(total - session_page.MESSAGES_PER_PAGE, 0) + 1
        offset = (page - 1) * STEPS_PER_PAGE
        steps = await history.steps(name, limit=STEPS_PER_PAGE + 1, offset=offset)
        steps, more = steps[:STEPS_PER_PAGE], len(steps) > STEPS_PER_PAGE
        forks = await history.forks(name) if session.forks else []
        shown = history, session, steps, forks
        return await self._render(
            request,
            "session",
            session=session,
            version=session_page.version_of(session, total),
            search=given["q"],
            start=start,
            total=total,
            per_page=session_page.MESSAGES_PER_PAGE,
            **await session_page.read_conversation(*shown, start, total, given["q"]),
            sections=await session_page.read_timeline(*shown, is_first=page == 1, is_last=not more),
            page=page,
            more=more,
        )

    async def version(self, request: Request) -> Response:
        """An open session page asks for this, and loads itself again when the answer changes."""
        name = parameters.session_id(request)
        session, (total, _) = await self._history.session(name), await self._history.counts(name)
        return PlainTextResponse(session_page.version_of(session, total))

    async def message(self, request: Request) -> Response:
        name, position = parameters.session_id(request), parameters.number(request, "n")
        for found in await self._history.messages(name, limit=1, offset=position - 1):
            return await _download(f"message-{position}", found.value)
        raise HTTPException(404, f"The session has no message {position}.")

    async def step(self, request: Request) -> Response:
        step = await self._step(request)
        near = await self._history.steps(step.session_id, limit=3, offset=max(step.number - 2, 0))
        parts = {name: await self._part(name, step) for name in self._readers if name != "state"}
        if step.kind != "activity":  # Only an activity has an input of its own.
            parts["state"] = await self._part("state", step)
        attempts = await session_page.attempts_of(self._history, step)
        return await self._render(
            request,
            "step",
            step=step,
            parts=parts,
            attempts=[(each, each.error and outline(each.error)) for each in attempts],
            neighbours={each.number - step.number: each.key for each in near},
            page=(step.number - 1) // STEPS_PER_PAGE + 1,
        )

    async def value(self, request: Request) -> Response:
        name = request.query_params.get("part", "")
        if name not in self._readers:
            raise HTTPException(400, f"`part` is one of {', '.join(self._readers)}.")
        step = await self._step(request)
        return await _download(f"step-{step.number}-{name}", await self._readers[name](step))

    async def charts(self, request: Request) -> Response:
        given = parameters.texts(request, "range", "since", "until", "label")
        has_dates = given["since"] or given["until"]
        given["range"] = "" if has_dates else given["range"] or _USUAL_RANGE
        start = given["since"] or ("" if given["range"] == "all" else given["range"])
        within = {"since": start, "until": given["until"]}
        since, until = parameters.time_range(**within)
        keys = sorted(
            {key for each in await self._history.sessions(limit=10) for key in each.labels}
        )
        label = given["label"] or next(iter(keys), DEFAULT_KEYS[0])
        totals, drawn = await charts.read(self._history, since, until, label, within)
        return await self._render(
            request,
            "charts",
            charts=drawn,
            totals=totals,
            given=given,
            ranges=_RANGES,
            label=label,
            label_keys=keys,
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

    async def _part(self, name: str, step: Step) -> Part:
        try:
            value = await self._readers[name](step)
        except StepstoreError as error:
            return Part(None, str(error))
        absent = value is None or (name == "interrupts" and not value)
        return Part(None if absent else await asyncio.to_thread(outline, value))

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


async def _download(name: str, value: Any) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.json"'}
    return Response(await asyncio.to_thread(to_json, value), 200, headers, "application/json")


async def _static(request: Request) -> Response:
    return rendering.static_file(request.scope["path"].rpartition("/")[2])
