"""`store.history`: typed, paged reads of sessions, runs and steps."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any, cast, get_args

from stepstore._util.concurrency import chunks
from stepstore._util.json_text import to_json
from stepstore._util.text import escape_id, name_digest, unescape_id
from stepstore._util.times import parse_time
from stepstore.conversations.records import Message
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, NotFoundError
from stepstore.graph_runs.records import GraphRun
from stepstore.graph_runs.repository import summaries
from stepstore.history import change_queries, queries, session_queries, total_queries
from stepstore.history.cursor import Cursor
from stepstore.history.exact import ExactValues
from stepstore.history.exact_messages import MessageReader
from stepstore.history.page_reads import PageReads
from stepstore.history.records import (
    Attempt,
    Changes,
    Fork,
    Input,
    Run,
    Selection,
    Session,
    SessionFilter,
    Stats,
    Step,
    step_key,
)
from stepstore.history_sink.rows import AttemptKey, id_in_key
from stepstore.sessions import repository as sessions
from stepstore.sessions.labels import checked
from stepstore.sessions.records import SessionRef, SessionStatus, StepStatus
from stepstore.sessions.registry import unknown_session
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader

Moment = datetime | date | timedelta | str
"""A time, the start of a day in UTC, a duration ago, or any of those as text."""

STEP_STATUSES = get_args(StepStatus)
SESSION_STATUSES = get_args(SessionStatus)
_READ_SECONDS = 60.0
_STREAM_PAGE = 200


class History(ExactValues):
    """Reads of sessions, runs and steps. Get it as `store.history`.

    A `session_id` may be any value whose `str` is the id, and an unknown one raises NotFoundError.
    `namespace` is by default `store.namespace`. `limit` and `offset` pick a page of the result.
    `labels` keeps the sessions that have all of those labels.
    """

    def __init__(
        self,
        database: Database,
        reader: BlobReader,
        converters: Converters,
        namespace_or_default: Callable[[str | None], str],
    ) -> None:
        super().__init__(reader, converters)
        self._database = database.with_timeout(_READ_SECONDS)
        self._namespace_or_default = namespace_or_default

    async def sessions(
        self,
        *,
        namespace: str | None = None,
        search: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        status: str | None = None,
        graph: str | None = None,
        has_failed_step: bool = False,
        has_failed_tool_call: bool = False,
        limit: int | None = 50,
        offset: int = 0,
    ) -> list[Session]:
        """Sessions, the most recently active first.

        Args:
            search: Words in its messages, any part of its id or a workflow's, or a label's value.
                Case does not matter. See `searches_messages`.
            since: Only sessions that were active then or later. Text is a date or such as "36h".
            until: Only sessions that started before then.
            status: Only sessions with this status.
            graph: Only sessions in which this graph ran.
            has_failed_step: Only sessions in which a step failed or timed out.
            has_failed_tool_call: Only sessions in which a tool call was answered with an error.
        """
        wanted = self._filter(
            namespace,
            search,
            labels,
            since,
            until,
            status,
            graph,
            has_failed_step,
            has_failed_tool_call,
        )
        return await session_queries.sessions(self._database, wanted, limit, offset)

    async def matching(self, **filters: Any) -> Sequence[int]:
        """Internal ids of all the sessions that pass the `filters` of `sessions`.

        `stats` and `costs` take the result as `among`.
        """
        database = self._database.with_timeout(LONG)
        return await session_queries.matching(database, self._filter(**filters))

    async def searches_messages(self, *, namespace: str | None = None) -> bool:
        """False where content is encoded, so that `search` covers only ids and labels."""
        namespace = self._namespace_or_default(namespace)
        return not await session_queries.has_hidden_messages(self._database, namespace)

    async def awaits_backfill(self, *, namespace: str | None = None) -> bool:
        """True while `search` misses the words of sessions from before an upgrade."""
        return await sessions.await_backfill(self._database, self._namespace_or_default(namespace))

    async def messages(
        self,
        session_id: object,
        *,
        namespace: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Message]:
        """Each of a session's messages once, in order, and exactly as it was."""
        session = await self._find(session_id, namespace)
        return await MessageReader(self._database, self, session).page(limit, offset)

    async def conversation(
        self, session_id: object, *, namespace: str | None = None
    ) -> list[Message]:
        """The root graph's own messages, on the branch of the thread's head.

        It has those that were trimmed or summarized since, but no subagent's and no private list.
        """
        session = await self._find(session_id, namespace)
        return await MessageReader(self._database, self, session).conversation()

    async def inputs(
        self, session_id: object, *, namespace: str | None = None, kind: str | None = None
    ) -> list[Input]:
        """The exact inputs and resume values that a session's graphs were given, oldest first.

        Args:
            kind: Only those of this kind, "input" or "resume".
        """
        rows = await queries.inputs(self._database, await self._find(session_id, namespace))
        rows = [row for row in rows if kind in (None, row.kind)]
        await self.preload(rows)
        return [
            Input(
                cast(Any, row.kind),
                await self.delta(row),
                row.started_at,
                row.run_id,
                row.checkpoint_id,
            )
            for row in rows
        ]

    async def questions(self, session_id: object, *, namespace: str | None = None) -> list[Step]:
        """The interrupted steps that still wait for an answer. `interrupts` gives what each asked."""
        session = await self._find(session_id, namespace)
        summary = await session_queries.session(self._database, session)
        if not summary or summary.status != "waiting":
            return []
        unanswered = await queries.open_questions(self._database, session)
        order = await queries.step_order(self._database, session)
        return await queries.steps(
            self._database, session, [s for s in order if s[1] in unanswered]
        )

    async def forks(
        self, session_id: object, *, namespace: str | None = None, limit: int = 1000
    ) -> list[Fork]:
        """Where a session's checkpoints branch, oldest first."""
        return await queries.forks(self._database, await self._find(session_id, namespace), limit)

    async def counts(self, session_id: object, *, namespace: str | None = None) -> tuple[int, int]:
        """How many items `messages` and `steps` have for a session, for paging."""
        return await queries.counts(self._database, await self._find(session_id, namespace))

    async def session(self, session_id: object, *, namespace: str | None = None) -> Session:
        """One session."""
        ref = await self._find(session_id, namespace)
        if found := await session_queries.session(self._database, ref):
            return found
        raise unknown_session(session_id, ref.namespace)

    async def resolve(self, typed: str, *, namespace: str | None = None) -> str:
        """The id that a person has `typed`: in the escaped form in which it is listed, or as it is."""
        namespace = self._namespace_or_default(namespace)
        for candidate in dict.fromkeys([unescape_id(typed), typed, typed.strip()]):
            if await sessions.find(self._database, namespace, candidate):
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
        session = await self._find(session_id, namespace)
        return await session_queries.runs(self._database, session, limit, offset)

    async def graph_runs(
        self,
        session_id: object,
        *,
        namespace: str | None = None,
        limit: int = 1000,
        offset: int = 0,
    ) -> list[GraphRun]:
        """The calls of a session's graphs under `store.graphs`, in their order of arrival."""
        session = await self._find(session_id, namespace)
        return await summaries(self._database, session, limit, offset)

    async def steps(
        self,
        session_id: object,
        *,
        namespace: str | None = None,
        limit: int = 1000,
        offset: int = 0,
    ) -> list[Step]:
        """A session's steps: by superstep, and within one by task path."""
        session = await self._find(session_id, namespace)
        order = await queries.step_order(self._database, session, limit=limit, offset=offset)
        return await queries.steps(self._database, session, order)

    async def step(
        self, session_id: object, number: int | str, *, namespace: str | None = None
    ) -> Step:
        """The step with this `number` in a session, counted from 1, or with this `Step.key`."""
        if isinstance(number, str):
            session = await self._find(session_id, namespace)
            order = await queries.step_order(self._database, session)
            wanted = [each for each in order if step_key(each[1].run, each[1].key) == number]
            for step in await queries.steps(self._database, session, wanted):
                return step
        elif 0 < number < 2**31:
            for step in await self.steps(
                session_id, namespace=namespace, limit=1, offset=number - 1
            ):
                return step
        raise NotFoundError(
            f"Session {escape_id(str(session_id))} has no step {escape_id(str(number))[:100]}. "
            "`stepstore show` lists its steps."
        )

    async def stream(
        self,
        session_id: object = None,
        *,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        graph: str | None = None,
        status: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> AsyncIterator[Step]:
        """Every matching step of one session or of all, in bounded memory.

        Args:
            graph: Only this graph's steps.
            status: Only steps with this status.
            since: Only steps that ended then or later. One that still runs counts by its start.
            until: Only steps that started before then.
        """
        since, until = _moment(since), _moment(until)
        async for session in self._one_or_all(session_id, namespace, labels, since, until):
            order = await queries.step_order(
                self._database, session, graph=graph, status=status, since=since, until=until
            )
            async for step in self._paged(session, order):
                yield step

    async def changes(
        self,
        cursor: str | None = None,
        *,
        session_id: object = None,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        graph: str | None = None,
        status: str | None = None,
    ) -> Changes:
        """The steps that were added or corrected since an earlier result's `cursor`, or else all.

        Each step's final form comes at least once, so keep the last one of each `Step.key`.

        Args:
            graph: Only this graph's steps.
            status: Only steps with this status.
        """
        database, namespace = (
            self._database.with_timeout(LONG),
            self._namespace_or_default(namespace),
        )
        only = None if session_id is None else str(session_id)
        about = await change_queries.store_id(database), namespace, only, checked(labels or {})
        subject = name_digest(to_json([*about, graph, status], sort_keys=True)).hex
        earlier = None if cursor is None else Cursor.from_text(cursor, subject)
        # Taken first, so that whatever changes while the steps are read comes again next time.
        now = await change_queries.cursor_now(database, subject, namespace)

        async def changed(earlier: Cursor) -> AsyncIterator[Step]:
            found = await change_queries.changed_steps(database, namespace, earlier)
            if labels:
                wanted = set(await sessions.labelled(database, namespace, checked(labels)))
                found = {session: keys for session, keys in found.items() if session in wanted}
            for session, keys in found.items():
                if only in (None, session.name):
                    order = await queries.step_order(database, session, graph=graph, status=status)
                    if keys is not None:
                        order = [(n, k) for n, k in order if (k.run, id_in_key(k.key)) in keys]
                    async for step in self._paged(session, order):
                        yield step

        everything = partial(self.stream, only, labels=labels, graph=graph, status=status)
        return Changes(
            changed(earlier) if earlier else everything(namespace=namespace), now.to_text()
        )

    async def _paged(
        self, session: SessionRef, order: Sequence[tuple[int, AttemptKey]]
    ) -> AsyncIterator[Step]:
        for page in chunks(order, _STREAM_PAGE):
            for step in await queries.steps(self._database, session, page):
                yield step

    async def stats(
        self,
        *,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        among: Sequence[int] | None = None,
    ) -> Stats:
        """Totals of nodes, tokens and storage.

        Args:
            since: Only steps and calls from then on, and the storage of sessions active since then.
            until: Only steps and calls before then.
            among: Only these sessions, which `matching` has given.
        """
        selection = self._selection(namespace, labels, since, until, among)
        return await total_queries.stats(self._database.with_timeout(LONG), selection)

    async def costs(
        self,
        by: str | Sequence[str] = (),
        *,
        label: str | None = None,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        among: Sequence[int] | None = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """Sums of model calls, under the names that `token_usage` has.

        With a `limit`, the dearest come first. `cost` leaves out the `unpriced_calls`.

        Args:
            by: Any of day, hour, session_id, graph, agent, node, provider, model and service_tier.
            label: Also sum by the value of this label, which each row then has as `label`.
            since: Only calls from then on. Those of removed sessions count at the start of their day.
            until: Only calls before then.
            among: Only these sessions, which `matching` has given.
        """
        groups = [by] if isinstance(by, str) else list(by)
        known = total_queries.COST_GROUPS
        if unknown := [name for name in groups if name not in known]:
            raise ConfigurationError(
                f"Cannot sum costs by {unknown[0]!r}. Use any of: {', '.join(known)}."
            )
        selection = self._selection(namespace, labels, since, until, among)
        return await total_queries.costs(
            self._database.with_timeout(LONG), selection, groups, label, limit
        )

    async def storage(self, session_id: object, *, namespace: str | None = None) -> tuple[int, int]:
        """The bytes handed over for a session and its workflows, and the bytes stored."""
        return await queries.storage(self._database, await self._find(session_id, namespace))

    async def attempts(self, step: Step) -> list[Attempt]:
        """Every attempt at a `step`, each with its exact error."""
        return [
            replace(attempt, error=await self._error(step, attempt.error, result))
            for attempt, result in (await queries.attempts(self._database, [step]))[step.key]
        ]

    async def attempts_by_step(self, steps: Sequence[Step]) -> dict[str, list[Attempt]]:
        """The attempts at several `steps`, by `Step.key`. Their errors are the SQL copies."""
        found = await queries.attempts(self._database, steps) if steps else {}
        return {key: [attempt for attempt, _ in tried] for key, tried in found.items()}

    async def currency(self) -> str | None:
        """That of every cost. None until that of prices from release 0.1 has been stated."""
        return await total_queries.currency(self._database)

    async def page_reads(self, session_id: object, *, namespace: str | None = None) -> PageReads:
        """The further reads that the viewer makes of a session. They may change in any release."""
        return PageReads(self._database, self._reader, await self._find(session_id, namespace))

    def _filter(
        self,
        namespace: str | None = None,
        search: str | None = None,
        labels: Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        status: str | None = None,
        graph: str | None = None,
        has_failed_step: bool = False,
        has_failed_tool_call: bool = False,
    ) -> SessionFilter:
        return SessionFilter(
            self._namespace_or_default(namespace),
            search and search.strip(),
            checked(labels or {}),
            _moment(since),
            _moment(until),
            status,
            graph,
            has_failed_step,
            has_failed_tool_call,
        )

    def _selection(
        self,
        namespace: str | None,
        labels: Mapping[str, Any] | None,
        since: Moment | None,
        until: Moment | None,
        among: Sequence[int] | None,
    ) -> Selection:
        namespace = self._namespace_or_default(namespace)
        return Selection(namespace, checked(labels or {}), _moment(since), _moment(until), among)

    async def _find(self, session_id: object, namespace: str | None) -> SessionRef:
        namespace = self._namespace_or_default(namespace)
        found = await sessions.find(self._database, namespace, str(session_id))
        if found and found.is_session:
            return found
        raise unknown_session(session_id, namespace)

    async def _one_or_all(
        self,
        session_id: object,
        namespace: str | None,
        labels: Mapping[str, Any] | None,
        since: datetime | None,
        until: datetime | None,
    ) -> AsyncIterator[SessionRef]:
        if labels:
            namespace = self._namespace_or_default(namespace)
            for session in await sessions.labelled(self._database, namespace, checked(labels)):
                if session_id is None or session.name == str(session_id):
                    yield session
            return
        if session_id is not None:
            yield await self._find(session_id, namespace)
            return
        namespace = self._namespace_or_default(namespace)
        if since or until:
            for session in await sessions.sessions_with_steps(
                self._database, namespace, since, until
            ):
                yield session
            return
        async for session in sessions.sessions_in(self._database, namespace):
            yield session


def _moment(given: Moment | None) -> datetime | None:
    if isinstance(given, timedelta):
        return datetime.now(UTC) - given
    if isinstance(given, datetime):
        return given if given.tzinfo else given.replace(tzinfo=UTC)
    return None if given is None else parse_time(str(given))
