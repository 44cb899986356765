"""`store.history`: typed, paged reads of sessions, runs and steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

from stepstore._util.text import escape_id, unescape_id
from stepstore.conversations.records import Message
from stepstore.database import LONG
from stepstore.errors import NotFoundError
from stepstore.graph_runs.records import GraphRun
from stepstore.graph_runs.repository import summaries
from stepstore.history import queries, session_queries
from stepstore.history.base import Moment, as_time
from stepstore.history.exact_messages import MessageReader
from stepstore.history.exports import Exports
from stepstore.history.page_reads import PageReads
from stepstore.history.records import (
    Attempt,
    Fork,
    Input,
    Run,
    Session,
    SessionFilter,
    Step,
    step_key,
)
from stepstore.history.totals import Totals
from stepstore.sessions import repository as sessions
from stepstore.sessions.labels import checked
from stepstore.sessions.records import SessionStatus, StepStatus
from stepstore.sessions.registry import unknown_session

STEP_STATUSES = get_args(StepStatus)
SESSION_STATUSES = get_args(SessionStatus)


class History(Exports, Totals):
    """Reads of sessions, runs and steps. Get it as `store.history`.

    A `session_id` may be any value whose `str` is the id, and an unknown one raises NotFoundError.
    `namespace` is by default `store.namespace`. `limit` and `offset` pick a page of the result.
    `labels` keeps the sessions that have all of those labels.
    """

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
        wanted = replace(
            self._filter(namespace, search, labels, since, until),
            status=status,
            graph=graph,
            has_failed_step=has_failed_step,
            has_failed_tool_call=has_failed_tool_call,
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
        **others: Any,
    ) -> SessionFilter:
        return SessionFilter(
            self._namespace_or_default(namespace),
            search and search.strip(),
            checked(labels or {}),
            as_time(since),
            as_time(until),
            **others,
        )
