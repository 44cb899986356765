"""Expires the history of idle sessions. That releases their pins; gc then frees the bytes."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import partial

from stepstore._util.concurrency import Progress
from stepstore._util.text import sql_safe
from stepstore.checkpoints import call_repository
from stepstore.checkpoints import repository as checkpoints
from stepstore.database import Connection, Database
from stepstore.errors import BlobError, ConfigurationError
from stepstore.graph_runs import repository as graph_runs
from stepstore.history_sink.repository import clear_content
from stepstore.retention import queries
from stepstore.retention.log import logged
from stepstore.retention.removal import delete_history
from stepstore.retention.waiting import is_waiting
from stepstore.sessions import hold_repository, namespace_repository, run_repository
from stepstore.sessions.labels import Labels
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.repository import lock_scope
from stepstore.streams.repository import delete_streams

_EXAMPLES = 20


class UnknownNamespaceError(ConfigurationError):
    """Nothing has been stored in the namespace to prune."""


@dataclass(frozen=True, slots=True)
class PrunePolicy:
    older_than: timedelta
    namespace: str | None
    """None for every namespace."""
    graph: str | None
    keep_checkpoints: int | None
    content_only: bool
    include_waiting: bool = False
    labels: Labels | None = None

    def __post_init__(self) -> None:
        if self.keep_checkpoints is not None and not 1 <= self.keep_checkpoints < 2**31:
            raise ConfigurationError("`keep_checkpoints` must be from 1 to 2,147,483,647.")
        # An unset shell variable must not widen a prune to everything.
        if self.graph == "":
            raise ConfigurationError("The graph to prune is empty. Name it or omit it.")

    @property
    def removes_session(self) -> bool:
        return self.keep_checkpoints is None and not self.content_only

    @property
    def spares_waiting(self) -> bool:
        """Dropping only the older checkpoints leaves all that a resume needs."""
        return not self.include_waiting and (self.removes_session or self.content_only)


@dataclass
class PrunePlan:
    """What `store.prune` did or, unless it was `applied`, would do."""

    applied: bool
    namespaces: list[str] = field(default_factory=list)
    sessions: int = 0
    steps: int = 0
    checkpoints: int = 0
    bytes: int = 0
    """The size of the removed rows and of their blobs. Temporal may still need some of those."""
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


async def prune(
    database: Database, reader: BlobReader, policy: PrunePolicy, apply: bool, progress: Progress
) -> PrunePlan:
    database = database.with_timeout(600)
    plan = PrunePlan(apply, await _namespaces(database, policy.namespace))
    cutoff = await database.now() - policy.older_than

    async def judge(session: int, used_at: datetime) -> PrunePlan:
        if used_at > cutoff:
            return PrunePlan(apply, kept_active=1)
        # This is read before the lock is taken. A write in between makes the session active.
        try:
            waiting = policy.spares_waiting and await is_waiting(database, reader, session)
        except BlobError as error:
            if not isinstance(error.__cause__, ConfigurationError):
                return PrunePlan(apply, kept_unreadable=1)
            raise ConfigurationError(
                f"Stopped after {plan.sessions:,} sessions, since prune cannot read whether the "
                f"next one waits for approval. {error.__cause__} Or add --include-waiting."
            ) from error
        expire = partial(_expire, policy, session, waiting, cutoff, apply)
        return await database.transact(expire)

    async with logged(database, "prune", apply) as details:
        try:
            async for session, used_at in queries.last_uses(
                database,
                policy.namespace,
                policy.labels,
                whole=policy.removes_session,
                content=policy.content_only,
                keep=policy.keep_checkpoints or 0,
            ):
                _count(plan, await judge(session, used_at))
                progress(f"{plan.sessions:,} sessions")
            if apply and policy.removes_session and not policy.labels:
                await run_repository.expire_loading_runs(database, plan.namespaces, cutoff)
        finally:
            details |= asdict(policy) | asdict(plan)
            details["labels"] = policy.labels and sorted(policy.labels)  # Values name people.
            del details["examples"]
    return plan


async def _namespaces(database: Database, wanted: str | None) -> list[str]:
    known = [each.name for each in await namespace_repository.list_namespaces(database)]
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
    policy: PrunePolicy,
    session: int,
    waiting: bool | None,
    cutoff: datetime,
    apply: bool,
    connection: Connection,
) -> PrunePlan:
    """The plan for one session, which is judged and changed under one lock."""
    if apply:
        await lock_scope(connection, session)
    if not (state := await queries.session_use(connection, session)):
        return PrunePlan(apply)
    # A session that other graphs also used is theirs as well.
    if policy.graph and state.graphs != [sql_safe(policy.graph)]:
        return PrunePlan(apply, kept_other_graph=1)
    if await hold_repository.holds(connection, [session]):
        return PrunePlan(apply, kept_held=1)
    if state.is_open:
        return PrunePlan(apply, kept_open=1)
    if state.used_at > cutoff:
        return PrunePlan(apply, kept_active=1)
    if policy.spares_waiting and (state.status == "waiting" if waiting is None else waiting):
        return PrunePlan(apply, kept_waiting=1)

    plan, keep = (
        PrunePlan(apply, sessions=1, examples=[state.session.name]),
        policy.keep_checkpoints,
    )
    plan.checkpoints, plan.bytes = await checkpoints.measure_trim(connection, session, keep or 0)
    if policy.removes_session:
        plan.steps, plan.bytes = state.steps, state.bytes
        if apply:
            await delete_history(connection, state.session)
        return plan
    clears = policy.content_only and state.has_content
    if clears:
        plan.steps, plan.bytes = state.steps_with_content, state.bytes
    if not (clears or plan.checkpoints):
        return PrunePlan(apply)
    if apply and keep:
        await checkpoints.trim(connection, session, keep=keep)
    elif apply:
        await checkpoints.delete_checkpoints(connection, session)
    if apply and policy.content_only:
        await clear_content(connection, session)
        await run_repository.clear_run_errors(connection, session)
        await checkpoints.clear_error(connection, session)
        await call_repository.delete_calls(connection, session)
        await delete_streams(connection, session)
        await graph_runs.clear_content(connection, session)
    return plan
