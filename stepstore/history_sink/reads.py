"""`store.history`: typed, paged reads of sessions, runs and steps."""

from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import Any, TypeVar

from stepstore.database import Row
from stepstore.errors import NotFoundError
from stepstore.history_sink.exact import ExactValues
from stepstore.history_sink.records import Attempt, Location, Run, Session, Step
from stepstore.history_sink.stats import Stats, read_stats
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import escape_id, name_digest, sql_safe, unescape_id
from stepstore.work import chunks

R = TypeVar("R")

STEP_STATUSES = (
    "running",
    "reported",
    "completed",
    "interrupted",
    "failed",
    "timed_out",
    "cancelled",
)
SESSION_STATUSES = (
    "running",
    "waiting",
    "idle",
    "completed",
    "failed",
    "cancelled",
    "terminated",
    "timed_out",
    "continued_as_new",
    "unknown",
)
_READ_SECONDS = 60.0
_STREAM_PAGE = 200

# A superstep's tasks stay together, whichever began first; subgraphs restart their step numbers.
_ORDER = """
SELECT * FROM (
    SELECT run, key, attempt, graph, status, started_at, row_number() OVER (ORDER BY
        superstep_at, inherited_from NULLS FIRST, checkpoint_id, step, path NULLS FIRST, node,
        started_at, length(key), key) AS number
    FROM (
        SELECT run, key, attempt, graph, shown_status AS status, started_at, inherited_from,
            checkpoint_id, step, path, node, min(started_at) OVER (
                PARTITION BY run, kind = 'update', coalesce(checkpoint_id::text, key)) AS superstep_at
        FROM stepstore._judged WHERE session = :session AND counts
    ) placed
) numbered
WHERE (CAST(:graph AS text) IS NULL OR graph = :graph)
    AND (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:since AS timestamptz) IS NULL OR started_at >= :since)
    AND (CAST(:until AS timestamptz) IS NULL OR started_at < :until)
ORDER BY number LIMIT :limit OFFSET :offset
"""
_STEPS = """
SELECT wanted.number, a.* FROM unnest(CAST(:numbers AS bigint[]), CAST(:runs AS uuid[]),
    CAST(:keys AS text[]), CAST(:attempts AS int[])) wanted (number, run, key, attempt),
LATERAL (
    SELECT j.*, w.name, w.exact_name FROM stepstore._judged j
    LEFT JOIN stepstore._scope w ON w.id = j.workflow
    WHERE (j.run, j.key, j.attempt) = (wanted.run, wanted.key, wanted.attempt) OFFSET 0
) a ORDER BY wanted.number
"""
# The page is picked first, so that only its sessions are summed up.
_SESSIONS = """
SELECT summed.* FROM (
    SELECT id FROM stepstore._scope
    WHERE namespace = :namespace AND active_at IS NOT NULL
        AND (CAST(:search AS text) IS NULL OR strpos(lower(name), lower(:search)) > 0)
    ORDER BY active_at DESC, id DESC OFFSET :skip
) page, LATERAL (SELECT * FROM stepstore._session WHERE id = page.id OFFSET 0) summed
WHERE (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:graph AS text) IS NULL OR :graph = ANY (graphs))
LIMIT :limit OFFSET :offset
"""


def _build(kind: type[R], row: Row, **given: Any) -> R:
    names: tuple[str, ...] = kind.__slots__  # type: ignore[attr-defined]
    return kind(*[given[name] if name in given else row[name] for name in names])


def _text(value: str | None) -> str | None:
    return sql_safe(value) if value else None


class History(ExactValues):
    """An id may be any value whose `str` is the id. Methods raise NotFoundError for unknown ones."""

    def __init__(self, blobs: Blobs, default_namespace: Callable[[], str]) -> None:
        super().__init__(blobs)
        self._default_namespace = default_namespace

    async def sessions(
        self,
        *,
        namespace: str | None = None,
        search: str | None = None,
        status: str | None = None,
        graph: str | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> list[Session]:
        """Sessions, the most recently active first. `search` matches any part of the id."""
        filtered = bool(status or graph)
        rows = await self._fetch(
            _SESSIONS,
            namespace=namespace or self._default_namespace(),
            search=_text(search),
            status=_text(status),
            graph=_text(graph),
            limit=limit,
            skip=0 if filtered else offset,
            offset=offset if filtered else 0,
        )
        return [_build(Session, row, session_id=exact_name(row, "session_id")) for row in rows]

    async def session(self, session_id: object, *, namespace: str | None = None) -> Session:
        scope = await self._scope(session_id, namespace)
        for row in await self._fetch(
            "SELECT * FROM stepstore._session WHERE id = :id", id=scope["id"]
        ):
            return _build(Session, row, session_id=str(session_id))
        raise unknown_session(session_id, scope["namespace"])

    async def resolve(self, typed: str, *, namespace: str | None = None) -> str:
        """The id that a person means: in the escaped form in which it is listed, or as it is."""
        namespace = namespace or self._default_namespace()
        for candidate in dict.fromkeys([unescape_id(typed), typed, typed.strip()]):
            if await self._fetch(
                "SELECT FROM stepstore._scope WHERE digest = :digest",
                digest=name_digest(namespace, candidate),
            ):
                return candidate
        return unescape_id(typed)

    async def runs(
        self,
        session_id: object,
        *,
        namespace: str | None = None,
        limit: int = 1000,
        offset: int = 0,
    ) -> list[Run]:
        """The workflow runs that served a session, oldest first."""
        rows = await self._fetch(
            """
            SELECT v.* FROM stepstore._session_run served,
                LATERAL (SELECT * FROM stepstore._run_summary WHERE id = served.run OFFSET 0) v
            WHERE served.session = :session
            ORDER BY v.started_at, v.closed_at LIMIT :limit OFFSET :offset
            """,
            session=(await self._scope(session_id, namespace))["id"],
            limit=limit,
            offset=offset,
        )
        return [_build(Run, row, session_id=str(session_id)) for row in rows]

    async def steps(
        self,
        session_id: object,
        *,
        namespace: str | None = None,
        limit: int = 1000,
        offset: int = 0,
    ) -> list[Step]:
        """A session's steps: by superstep, and within one by task path."""
        scope = await self._scope(session_id, namespace)
        return await self._steps(scope, await self._order(scope, limit=limit, offset=offset))

    async def step(self, session_id: object, number: int, *, namespace: str | None = None) -> Step:
        if 0 < number < 2**31:
            for step in await self.steps(
                session_id, namespace=namespace, limit=1, offset=number - 1
            ):
                return step
        raise NotFoundError(
            f"Session {escape_id(str(session_id))} has no step {number}. "
            "`stepstore show` lists its steps."
        )

    async def stream(
        self,
        session_id: object = None,
        *,
        namespace: str | None = None,
        graph: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[Step]:
        """Every matching step of one session or of all, in bounded memory."""
        async for scope in self._scopes(session_id, namespace):
            order = await self._order(
                scope, graph=_text(graph), status=_text(status), since=since, until=until
            )
            for page in chunks(order, _STREAM_PAGE):
                for step in await self._steps(scope, page):
                    yield step

    async def stats(self, *, namespace: str | None = None) -> Stats:
        return await read_stats(self._blobs.database, namespace or self._default_namespace())

    async def storage(self, session_id: object, *, namespace: str | None = None) -> tuple[int, int]:
        """The bytes handed over for a session and its workflows, and the bytes stored."""
        (row,) = await self._fetch(
            "SELECT coalesce(sum(size), 0), coalesce(sum(stored_size), 0) "
            "FROM stepstore._sized_blob WHERE scope = ANY (CAST(:id AS bigint) || ARRAY("
            "SELECT workflow FROM stepstore._run WHERE session = :id))",
            id=(await self._scope(session_id, namespace))["id"],
        )
        return row[0], row[1]

    async def attempts(self, step: Step) -> list[Attempt]:
        """Every attempt at a step, each with its exact error."""
        rows = await self._fetch(
            "SELECT * FROM stepstore._judged WHERE run = :run AND key = :key ORDER BY attempt",
            run=step._location.run,
            key=step._location.key,
        )
        attempts = []
        for row in rows:
            error = await self._error(step, row["error"], row["result"])
            status, is_final = row["shown_status"], row["counts"]
            attempts.append(_build(Attempt, row, status=status, is_final=is_final, error=error))
        return attempts

    async def _scope(self, session_id: object, namespace: str | None) -> Row:
        namespace = namespace or self._default_namespace()
        for row in await self._fetch(
            "SELECT id, namespace, name, exact_name FROM stepstore._scope "
            "WHERE digest = :digest AND active_at IS NOT NULL",
            digest=name_digest(namespace, str(session_id)),
        ):
            return row
        raise unknown_session(session_id, namespace)

    async def _scopes(self, session_id: object, namespace: str | None) -> AsyncIterator[Row]:
        if session_id is not None:
            yield await self._scope(session_id, namespace)
            return
        after = -1
        while page := await self._fetch(
            "SELECT id, namespace, name, exact_name FROM stepstore._scope WHERE id > :after "
            "AND namespace = :namespace AND active_at IS NOT NULL ORDER BY id LIMIT 500",
            namespace=namespace or self._default_namespace(),
            after=after,
        ):
            for row in page:
                yield row
            after = page[-1]["id"]

    async def _order(self, scope: Row, offset: int = 0, **given: Any) -> list[Row]:
        filters = dict.fromkeys(["graph", "status", "since", "until", "limit"]) | given
        return await self._fetch(_ORDER, session=scope["id"], offset=offset, **filters)

    async def _steps(self, scope: Row, order: Sequence[Row]) -> list[Step]:
        rows = await self._fetch(
            _STEPS,
            **{
                f"{name}s": [row[name] for row in order]
                for name in ("number", "run", "key", "attempt")
            },
        )
        session_id = exact_name(scope)
        return [
            _build(
                Step,
                row,
                namespace=scope["namespace"],
                session_id=session_id,
                workflow_id=exact_name(row) if row["workflow"] else None,
                run_id=str(row["run"]) if row["workflow"] else None,
                activity_id=row["key"].partition("\x1f")[0],
                status=row["shown_status"],
                task_path=row["path"] or "",
                checkpoint_ns=row["checkpoint_ns"] or "",
                checkpoint_id=row["checkpoint_id"] and str(row["checkpoint_id"]),
                inherited_from_run_id=row["inherited_from"] and str(row["inherited_from"]),
                _location=Location(
                    row["run"],
                    row["key"],
                    row["input"],
                    row["result"],
                    row["step"] is not None,
                    row["codec_context"],
                ),
            )
            for row in rows
        ]

    async def _fetch(self, sql: str, **params: Any) -> list[Row]:
        return await self._blobs.database.fetch(sql, params, _READ_SECONDS)


def unknown_session(session_id: object, namespace: str) -> NotFoundError:
    return NotFoundError(
        f"There is no session {escape_id(str(session_id))[:200]} in namespace {namespace!r}. "
        "`stepstore sessions` lists those that exist."
    )
