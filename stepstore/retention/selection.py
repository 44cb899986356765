"""Which sessions a command means: those that it names, or those with some labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepstore._util.text import escape_id
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, NotFoundError
from stepstore.sessions import repository as sessions
from stepstore.sessions.labels import describe, selector


async def selected(
    database: Database, namespace: str, ids: Sequence[object], labels: Mapping[str, Any] | None
) -> list[str]:
    names = [str(each) for each in ids if each is not None]
    wanted = selector(labels)
    if bool(names) == bool(wanted):
        raise ConfigurationError("Name a session or give labels, one or the other.")
    if not wanted:
        return names
    if found := await sessions.labelled(database, namespace, wanted, pruned=True):
        return [session.name for session in found]
    raise NotFoundError(
        f"No session in namespace {namespace!r} has the label {describe(wanted)}, "
        "so nothing was changed or deleted. Under a codec or `redact`, a session has only the "
        "labels that `Stepstore(labels=[...])` names."
    )


async def to_erase(
    database: Database, namespace: str, ids: Sequence[object], labels: Mapping[str, Any] | None
) -> tuple[list[str], list[str]]:
    """The sessions, and an obstacle for each one of somebody else's in which they took part."""
    wanted = selector(labels)
    shared = (
        await sessions.taken_part_in(database.with_timeout(LONG), namespace, wanted)
        if wanted
        else []
    )
    try:
        names = await selected(database, namespace, ids, labels)
    except NotFoundError:
        if not shared:
            raise
        names = []
    return names, [
        f"{describe(wanted or {})} took part in session {escape_id(each.name)}, which is somebody "
        "else's; erase that one by its id, or remove the label from it with `store.label`"
        for each in shared
    ]
