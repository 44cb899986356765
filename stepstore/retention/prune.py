"""Expires the history of idle sessions. That releases their pins; gc then frees the bytes."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import partial

from stepstore.checkpoints import trim
from stepstore.database import Connection, Row
from stepstore.errors import ConfigurationError
from stepstore.retention import sessions
from stepstore.retention.job import Job
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import sql_safe

_EXAMPLES = 20

_SESSIONS = """
SELECT id, digest, active_at FROM stepstore._scope
WHERE id > :after AND active_at IS NOT NULL
    AND (CAST(:namespace AS text) IS NULL OR namespace = :namespace)
ORDER BY id LIMIT 1000
"""
_INSPECT = """
SELECT s.*,
    EXISTS (
        SELECT FROM stepstore._run WHERE due_at IS NOT NULL
            AND id = ANY (ARRAY(SELECT run FROM stepstore._session_run WHERE session = :session))
    ) AS is_open,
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


@dataclass(frozen=True, slots=True)
class Policy:
    older_than: timedelta
    namespace: str | None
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


@dataclass
class PrunePlan:
    applied: bool
    sessions: int = 0
    steps: int = 0
    checkpoints: int = 0
    bytes: int = 0
    """What the removed rows held or pinned. Temporal may still claim some of it."""
    examples: list[str] = field(default_factory=list)
    """The ids of the first few sessions."""
    kept_active: int = 0
    kept_open: int = 0
    """Sessions with a run that is open, or not yet reconciled."""
    kept_held: int = 0
    kept_other_graph: int = 0


async def prune(job: Job, policy: Policy, apply: bool) -> PrunePlan:
    if policy.namespace and not await job.fetch(
        "SELECT FROM stepstore._namespace WHERE name = :name", name=sql_safe(policy.namespace)
    ):
        raise ConfigurationError(f"This store has no namespace {policy.namespace!r}.")
    plan = PrunePlan(apply)
    cutoff = (await job.fetch("SELECT clock_timestamp()"))[0][0] - policy.older_than
    async with job.logged("prune", apply) as details:
        try:
            async for page in job.pages(_SESSIONS, -1, namespace=policy.namespace):
                for session in page:
                    if session["active_at"] > cutoff:
                        plan.kept_active += 1
                        continue
                    expire = partial(_expire, policy, session, cutoff, apply)
                    _count(plan, await job.database.transact(expire, 600))
                    job.progress(f"{plan.sessions:,} sessions")
        finally:
            details |= asdict(policy) | asdict(plan)
            del details["examples"]
    return plan


def _count(plan: PrunePlan, one: PrunePlan) -> None:
    for name, value in vars(one).items():
        if name != "applied":
            setattr(plan, name, getattr(plan, name) + value)
    del plan.examples[_EXAMPLES:]


async def _expire(
    policy: Policy, session: Row, cutoff: datetime, apply: bool, connection: Connection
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
    if state["last_active_at"] > cutoff:
        return PrunePlan(apply, kept_active=1)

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
        statements += [_DROP_CONTENT, sessions.DELETE_CALLS]
    if not (plan.steps or plan.checkpoints):
        return PrunePlan(apply)
    for statement in statements if apply else ():
        await connection.fetch(statement, params)
    return plan
