"""The viewer's pages. The list and the session page read only the sessions that they show."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from stepstore._util.json_text import to_json
from stepstore._util.text import escape_id, unescape_id
from stepstore.errors import StepstoreError
from stepstore.history_sink.reads import SESSION_STATUSES
from stepstore.history_sink.records import Attempt, Run, Step
from stepstore.store import Stepstore
from stepstore.web import charts, rendering, timeline
from stepstore.web.outline import Node, outline
from stepstore.web.statuses import explain

SESSIONS_PER_PAGE = 25
STEPS_PER_PAGE = 200
_MOST_RUNS = 1000
_MOST_ATTEMPTS = 50
_STATIC = Path(__file__).with_name("static")


@dataclass(frozen=True, slots=True)
class Part:
    """One of a step's values, or why it cannot be read."""

    value: Node | None
    problem: str | None = None


class Pages:
    def __init__(self, store: Stepstore, temporal_ui: str | None) -> None:
        self._store = store
        self._history = store.history
        self._temporal_ui = temporal_ui and temporal_ui.rstrip("/")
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
            Route("/step", self.step),
            Route("/value", self.value),
            Route("/charts", self.charts),
            Route("/style.css", _static),
            Route("/icon.svg", _static),
        ]

    async def sessions(self, request: Request) -> Response:
        filters = {
            key: request.query_params.get(key, "").strip() for key in ("q", "status", "graph")
        }
        page = _number(request, "page", 1)
        found = await self._history.sessions(
            search=unescape_id(filters["q"]),
            status=filters["status"],
            graph=filters["graph"],
            limit=SESSIONS_PER_PAGE + 1,
            offset=(page - 1) * SESSIONS_PER_PAGE,
        )
        return self._render(
            request,
            "sessions",
            sessions=found[:SESSIONS_PER_PAGE],
            filters=filters,
            statuses=SESSION_STATUSES,
            graphs=sorted({graph for session in found for graph in session.graphs}),
            page=page,
            more=len(found) > SESSIONS_PER_PAGE,
        )

    async def session(self, request: Request) -> Response:
        name, page = _session_id(request), _number(request, "page", 1)
        session = await self._history.session(name)
        steps = await self._history.steps(
            name, limit=STEPS_PER_PAGE + 1, offset=(page - 1) * STEPS_PER_PAGE
        )
        steps, more = steps[:STEPS_PER_PAGE], len(steps) > STEPS_PER_PAGE
        runs = await self._history.runs(name, limit=_MOST_RUNS)
        sections = timeline.lay_out(
            steps,
            {step.number: await self._attempts(step) for step in steps if step.attempt > 1},
            {run.run_id: run for run in runs},
            now=datetime.now(UTC),
            waiting=session.status == "waiting" and not more,
        )
        # A run can fail before its first step, and that is worth seeing.
        stepless = [timeline.Section(run, run.started_at) for run in runs if not run.steps]
        drawn = {section.run for section in sections}
        for section in stepless if page == 1 else ():
            if section.run not in drawn:
                earlier = sum(other.started_at <= section.started_at for other in sections)
                sections.insert(earlier, section)
        return self._render(
            request, "session", session=session, sections=sections, page=page, more=more
        )

    async def step(self, request: Request) -> Response:
        step = await self._step(request)
        following = await self._history.steps(step.session_id, limit=1, offset=step.number)
        parts = {name: await self._part(name, step) for name in self._readers if name != "state"}
        if step.kind != "activity":  # Only an activity has an input of its own.
            parts["state"] = await self._part("state", step)
        attempts = await self._attempts(step)
        return self._render(
            request,
            "step",
            step=step,
            parts=parts,
            attempts=[(each, each.error and outline(each.error)) for each in attempts],
            more=bool(following),
            page=(step.number - 1) // STEPS_PER_PAGE + 1,
        )

    async def value(self, request: Request) -> Response:
        name = request.query_params.get("part", "")
        if name not in self._readers:
            raise HTTPException(400, f"`part` is one of {', '.join(self._readers)}.")
        step = await self._step(request)
        body = await asyncio.to_thread(to_json, await self._readers[name](step))
        disposition = f'attachment; filename="step-{step.number}-{name}.json"'
        return Response(body, 200, {"Content-Disposition": disposition}, "application/json")

    async def charts(self, request: Request) -> Response:
        stats = await self._history.stats()
        return self._render(
            request, "charts", charts=charts.charts(stats), totals=charts.totals(stats)
        )

    async def problem(self, request: Request, error: Exception) -> Response:
        status, message = explain(error)
        title = HTTPStatus(status).phrase
        response = self._render(request, "problem", title=title, message=message)
        response.status_code = status
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    async def _step(self, request: Request) -> Step:
        return await self._history.step(_session_id(request), _number(request, "n"))

    async def _attempts(self, step: Step) -> list[Attempt]:
        # Their errors may need a codec that this process lacks; the step still shows.
        with suppress(StepstoreError):
            return (await self._history.attempts(step))[-_MOST_ATTEMPTS:]
        return []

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

    def _render(self, request: Request, name: str, **values: Any) -> Response:
        root = quote(request.scope.get("root_path", "").rstrip("/"))

        def url(path: str = "", id: str | None = None, **query: Any) -> str:
            fields = {} if id is None else {"id": escape_id(id)}
            fields |= {k: v for k, v in query.items() if v and (k, v) != ("page", 1)}
            return f"{root}/{path}?{urlencode(fields, errors='replace')}".removesuffix("?")

        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(
            template.render(
                url=url, run_url=self._run_url, namespace=self._store.namespace, at=name, **values
            )
        )


async def _static(request: Request) -> Response:
    name = "style.css" if request.scope["path"].endswith(".css") else "icon.svg"
    return FileResponse(_STATIC / name, headers={"Cache-Control": "private, max-age=300"})


def _session_id(request: Request) -> str:
    if "id" not in request.query_params:
        raise HTTPException(400, "The address names no session. Add ?id=SESSION.")
    return unescape_id(request.query_params["id"])


def _number(request: Request, name: str, default: int | None = None) -> int:
    typed = request.query_params.get(name, str(default))
    if not re.fullmatch("[1-9][0-9]{0,8}", typed):
        raise HTTPException(400, f"`{name}` is a whole number from 1.")
    return int(typed)
