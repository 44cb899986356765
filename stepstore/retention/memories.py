"""What an erasure means for the items of `store.memories()`, and for Stores that are not ours."""

from stepstore._util.text import escape_id, first_few, printable
from stepstore.database import Executor
from stepstore.memories import repository
from stepstore.memories.records import SharedItem, describe_item
from stepstore.retention.records import EraseTargets
from stepstore.sessions import hold_repository
from stepstore.sessions import repository as sessions


async def obstacles(db: Executor, namespace: str, erased: EraseTargets) -> list[str]:
    shared = await repository.shared_items(db, erased.scopes, erased.user)
    return [await _obstacle(db, namespace, item) for item in shared]


async def _obstacle(db: Executor, namespace: str, item: SharedItem) -> str:
    name = describe_item(item.path, item.key)
    if holds := await hold_repository.holds(db, list(item.sessions)):
        return (
            f"{name} was also written under session {escape_id(holds[0].session_id)}, which is "
            "held; release it with `stepstore hold SESSION --release`"
        )
    others = [f"session {escape_id(other)}" for other in item.sessions.values()]
    others += ["a user of the API"] * item.has_user
    return (
        f"{name} was also written by {first_few(others, 3)}; erase them all in one command, or "
        f"delete it with `await store.memories(namespace={namespace!r})"
        f".adelete({item.path!r}, {item.key!r})`"
    )


async def not_reached(db: Executor, namespace: str, erased: EraseTargets) -> list[str]:
    found = [
        f"A graph of these sessions ran with a Store of the class {printable(name)}, which erase "
        "cannot reach. Delete what they put there."
        for name in await sessions.other_stores(db, erased.scopes)
    ]
    if await repository.has_items_without_writer(db, namespace):
        found.append(
            "Some memories were imported, or put outside any graph, so it is not known whose they "
            "are. If any concern these sessions, delete them with `store.memories().adelete`."
        )
    return found
