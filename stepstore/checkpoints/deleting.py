"""Deletes from threads as a checkpointer is asked to, unless they are held."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from stepstore._util.text import name_digest
from stepstore.checkpoints import call_repository, repository
from stepstore.database import LONG, Connection, Database
from stepstore.errors import RefusedError
from stepstore.graph_runs import repository as graph_runs
from stepstore.history_sink import repository as steps
from stepstore.sessions import hold_repository, run_repository
from stepstore.sessions import repository as sessions
from stepstore.storage_driver.repository import find_scope, lock_scope
from stepstore.streams.repository import delete_streams


async def delete_thread(database: Database, namespace: str, thread: str) -> None:
    """Its checkpoints and its steps' content go. Timings and counts stay."""
    for each in [thread, *await graph_runs.descendants(database, namespace, [thread])]:
        await _delete_one_thread(database, namespace, each)


async def _delete_one_thread(database: Database, namespace: str, thread: str) -> None:
    async def delete(connection: Connection, session: int) -> None:
        await run_repository.clear_run_errors(connection, session)
        await call_repository.delete_calls(connection, session)
        await delete_streams(connection, session)
        await graph_runs.clear_content(connection, session)
        await repository.delete_checkpoints(connection, session)
        await steps.cancel_open_interrupts(connection, session)
        await steps.clear_content(connection, session)
        await sessions.note_cleared(connection, session)

    async def delete_late_write(connection: Connection, session: int) -> None:
        if await repository.has_checkpoints_or_writes(connection, session):
            await delete(connection, session)

    await _unless_held(database, namespace, thread, delete)
    # A write that waited for the lock had already checked its predecessor, and so has gone through.
    await _unless_held(database, namespace, thread, delete_late_write)


async def keep_latest(database: Database, namespace: str, thread: str) -> None:
    await _unless_held(database, namespace, thread, partial(repository.trim, keep=1))


async def delete_graph_runs(database: Database, namespace: str, run_ids: Sequence[str]) -> None:
    runs = [name_digest(str(run_id)) for run_id in run_ids]

    async def delete(connection: Connection, session: int) -> None:
        await repository.trim(connection, session, graph_runs=runs)
        await repository.forget_status(connection, session)  # It may have been one of theirs.

    for thread in await repository.threads_of_graph_runs(database, namespace, runs):
        await _unless_held(database, namespace, thread, delete)


async def _unless_held(
    database: Database,
    namespace: str,
    thread: str,
    delete: Callable[[Connection, int], Awaitable[None]],
) -> None:
    async def locked(connection: Connection) -> None:
        if session := await find_scope(connection, namespace, thread):
            await lock_scope(connection, session)
            if await hold_repository.holds(connection, [session]):
                raise RefusedError(f"Thread {thread!r} is held. Release it first.")
            await delete(connection, session)

    await database.with_timeout(LONG).transact(locked)
