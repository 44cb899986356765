"""Expires the history of idle sessions. That releases their pins; gc then frees the bytes."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import partial

from stepstore.checkpoints import trim
from stepstore.database import Connection, Row
from stepstore.errors import BlobError, ConfigurationError
from stepstore.retention import sessions
from stepstore.retention.job import Job
from stepstore.retention.rewrite import fresh_reader
from stepstore.retention.waiting import is_waiting
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import sql_safe

_EXAMPLES = 20

_SESSIONS = """
SELECT id, digest, greatest(active_at, loaded_at) AS used_at FROM stepstore._scope
WHERE id > :after AND active_at IS NOT NULL
    AND (CAST(:namespace AS text) IS NULL OR namespace = :namespace)
ORDER BY id LIMIT 1000
"""
_INSPECT = """
SELECT s.*,
    EXISTS (
        SELECT FROM stepstore._run WHERE due_at IS NOT NULL
            AND id = ANY (ARRAY(SELECT run FROM stepstore._session_run WHERE session = :session))
    ) OR EXISTS (
        SELECT FROM stepstore._reader reader JOIN stepstore._run r USING (workflow)
        WHERE reader.session = s.digest AND r.due_at IS NOT NULL
    ) AS is_open,
    greatest(s.last_active_at, (SELECT loaded_at FROM stepstore._scope WHERE id = :session))
        AS used_at,
    (SELECT count(*) FROM stepstore._judged WHERE session = :session AND counts
        AND (delta IS NOT NULL OR input IS NOT NULL OR result IS NOT NULL OR error LIKE '%: %')
    ) AS steps_with_content,
    (SELECT coalesce(sum(pg_column_size(delta)), 0) FROM stepstore._attempt WHERE session = :session)
        + (SELECT coalesce(sum(stored_size), 0) FROM stepstore._sized_blob
            WHERE id = ANY (ARRAY(SELECT blob FROM stepstore._pin WHERE session = :session))) AS bytes
FROM stepstore._session s WHERE id = :session
"""
_DROP_CONTENT = """
UPDATE stepstore._attempt SET delta = NULL, delta_complete = false, input = NULL, result = NULL,
    error = split_part(error, ': ', 1)
WHERE session = :session
"""
# No session owns these rows, so none takes them along.
_DROP_LOADING_RUNS = """
DELETE FROM stepstore._run r USING stepstore._scope w
WHERE r.only_loaded AND r.due_at IS NULL AND r.closed_at <= :cutoff
    AND w.id = r.workflow AND w.namespace = ANY (:namespaces)
    AND NOT EXISTS (SELECT FROM stepstore._session_run WHERE run = r.id OFFSET 0)
"""


class UnknownNamespaceError(ConfigurationError):
    """Nothing has been stored in the namespace to prune."""


@dataclass(frozen=True, slots=True)
class Policy:
    older_than: timedelta
    namespace: str | None
    """None for every namespace."""
    graph: str | None
    keep_checkpoints: int | None
    content_only: bool
    include_waiting: bool = False

    def __post_init__(self) -> None:
        if self.keep_checkpoints is not None and not 1 <= self.keep_checkpoints < 2**31:
            raise ConfigurationError("`keep_checkpoints` must be from 1 to 2,147,483,647.")
        # An unset shell variable must not widen a prune to everything.
        if "" in (self.namespace, self.graph):
            raise ConfigurationError(
                "The namespace or graph to prune is empty. Name it or omit it."
            )

    @property
    def removes_session(self) -> bool:
        return self.keep_checkpoints is None and not self.content_only

    @property
    def spares_waiting(self) -> bool:
        """Dropping only the older checkpoints leaves all that a resume needs."""
        return not self.include_waiting and (self.removes_session or self.content_only)


@dataclass
class PrunePlan:
    applied: bool
    namespaces: list[str] = field(default_factory=list)
    sessions: int = 0
    steps: int = 0
    checkpoints: int = 0
    bytes: int = 0
    """What the removed rows held or pinned. Temporal may still claim some of it."""
    examples: list[str] = field(default_factory=list)
    """The ids of the first few sessions."""
    kept_active: int = 0
    kept_open: int = 0
    """Sessions that a run which is open, or not yet reconciled, has served or loaded."""
    kept_waiting: int = 0
    """Sessions that are paused at an interrupt or a breakpoint."""
    kept_unreadable: int = 0
    """Sessions that may be waiting, since their newest checkpoint is damaged."""
    kept_held: int = 0
    kept_other_graph: int = 0


async def prune(job: Job, policy: Policy, apply: bool) -> PrunePlan:
    plan = PrunePlan(apply, await _namespaces(job, policy.namespace))
    cutoff = (await job.fetch("SELECT clock_timestamp()"))[0][0] - policy.older_than
    reader = fresh_reader(job)

    async def judge(session: Row) -> PrunePlan:
        if session["used_at"] > cutoff:
            return PrunePlan(apply, kept_active=1)
        # This is read before the lock is taken. A write in between makes the session active.
        try:
            waiting = policy.spares_waiting and await is_waiting(job, reader, session["id"])
        except BlobError as error:
            if not isinstance(error.__cause__, ConfigurationError):
                return PrunePlan(apply, kept_unreadable=1)
            raise ConfigurationError(
                f"Stopped after {plan.sessions:,} sessions, since prune cannot read whether the "
                f"next one waits for approval. {error.__cause__} Or add --include-waiting."
            ) from error
        expire = partial(_expire, policy, session, waiting, cutoff, apply)
        return await job.database.transact(expire, 600)

    async with job.logged("prune", apply) as details:
        try:
            async for page in job.pages(_SESSIONS, -1, namespace=policy.namespace):
                for session in page:
                    _count(plan, await judge(session))
                    job.progress(f"{plan.sessions:,} sessions")
            if apply and policy.removes_session:
                await job.fetch(_DROP_LOADING_RUNS, cutoff=cutoff, namespaces=plan.namespaces)
        finally:
            details |= asdict(policy) | asdict(plan)
            del details["examples"]
    return plan


async def _namespaces(job: Job, wanted: str | None) -> list[str]:
    known = [row[0] for row in await job.fetch("SELECT name FROM stepstore._namespace ORDER BY 1")]
    if wanted is None or not known:
        return known
    if wanted not in known:
        raise UnknownNamespaceError(
            f"This store has no namespace {wanted!r}, only {', '.join(map(repr, known))}. "
            "Set TEMPORAL_NAMESPACE, or add --namespace or --all-namespaces."
        )
    return [wanted]


def _count(plan: PrunePlan, one: PrunePlan) -> None:
    for name, value in vars(one).items():
        if name != "applied":
            setattr(plan, name, getattr(plan, name) + value)
    del plan.examples[_EXAMPLES:]


async def _expire(
    policy: Policy,
    session: Row,
    waiting: bool | None,
    cutoff: datetime,
    apply: bool,
    connection: Connection,
) -> PrunePlan:
    """The plan for one session, which is judged and changed under one lock."""
    params = {"session": session["id"], "keep": policy.keep_checkpoints or 0}
    if apply:
        await sessions.lock(connection, session["id"])
    found = await connection.fetch(_INSPECT, params)
    if not found:
        return PrunePlan(apply)
    (state,) = found
    # A session that other graphs also used is theirs as well.
    if policy.graph and state["graphs"] != [sql_safe(policy.graph)]:
        return PrunePlan(apply, kept_other_graph=1)
    if state["held"]:
        return PrunePlan(apply, kept_held=1)
    if state["is_open"]:
        return PrunePlan(apply, kept_open=1)
    if state["used_at"] > cutoff:
        return PrunePlan(apply, kept_active=1)
    if policy.spares_waiting and (state["status"] == "waiting" if waiting is None else waiting):
        return PrunePlan(apply, kept_waiting=1)

    plan = PrunePlan(apply, sessions=1, examples=[exact_name(state, "session_id")])
    ((plan.checkpoints, plan.bytes),) = await connection.fetch(trim.MEASURE, params)
    if policy.removes_session:
        plan.steps, plan.bytes = state["steps"], state["bytes"]
        if apply:
            await sessions.delete_history(connection, session["id"], session["digest"])
        return plan
    statements = [trim.KEEP_LAST] if policy.keep_checkpoints else list(sessions.DELETE_CHECKPOINTS)
    if policy.content_only and state["steps_with_content"]:
        plan.steps, plan.bytes = state["steps_with_content"], state["bytes"]
    if policy.content_only:
        statements += [_DROP_CONTENT, sessions.DELETE_CALLS]
    if not (plan.steps or plan.checkpoints):
        return PrunePlan(apply)
    for statement in statements if apply else ():
        await connection.fetch(statement, params)
    return plan
