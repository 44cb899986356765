"""Which sessions a command means: those that it names, or those with some labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepstore.database import Database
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
