"""Goes through a session's stored steps to change their rows, while others may change them too."""

from collections.abc import Awaitable, Callable

from stepstore._util.concurrency import chunks
from stepstore.database import Database
from stepstore.history import queries
from stepstore.history.records import Step
from stepstore.history_sink.repository import row_versions
from stepstore.history_sink.rows import AttemptKey
from stepstore.sessions.records import SessionRef

_PAGE = 200
_ROUNDS = 3


async def revise_steps(
    database: Database,
    session: SessionRef,
    revise: Callable[[Step, AttemptKey, int], Awaitable[bool]],
    *,
    only_copies: bool,
) -> bool:
    """Returns whether every row was revised.

    `revise` is given a row's version, and returns False if the row has changed since. It then gets
    that row again in the next round.
    """
    done: set[AttemptKey] = set()
    for _ in range(_ROUNDS):
        versions = await row_versions(database, session.id, only_copies=only_copies)
        for page in chunks([key for key in versions if key not in done], _PAGE):
            for step in await queries.stored_rows(database, session, page):
                key = AttemptKey(step._location.run, step._location.key, step.attempt)
                if await revise(step, key, versions[key]):
                    done.add(key)
        if done.issuperset(versions):
            return True
    return False
