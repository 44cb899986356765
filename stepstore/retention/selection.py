"""Which sessions a command means: those that it names, or those with some labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from stepstore._util.text import escape_id
from stepstore.api_rows import assistant_repository
from stepstore.api_rows.cron_repository import count_of_user
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, NotFoundError
from stepstore.graph_runs.repository import descendants
from stepstore.memories.records import user_digest
from stepstore.memories.repository import has_written
from stepstore.retention.queries import hides_user_labels
from stepstore.sessions import label_repository
from stepstore.sessions.labels import describe, selector
from stepstore.sessions.namespace_repository import get_namespace

_ONLY_NAMED_LABELS = (
    "Under a codec or `redact`, a session has only the labels that `Stepstore(labels=[...])` names."
)


async def selected(
    database: Database, namespace: str, ids: Sequence[object], labels: Mapping[str, Any] | None
) -> list[str]:
    names = [str(each) for each in ids if each is not None]
    wanted = selector(labels)
    if bool(names) == bool(wanted):
        raise ConfigurationError("Name a session or give labels, one or the other.")
    if not wanted:
        return names
    if found := await label_repository.labelled(database, namespace, wanted, pruned=True):
        return [session.name for session in found]
    known = await get_namespace(database, namespace)
    raise NotFoundError(
        f"No session in namespace {namespace!r} has the label {describe(wanted)}, "
        "so nothing was changed or deleted."
        + (f" {_ONLY_NAMED_LABELS}" if known and (known.has_codec or known.restricts_copy) else "")
    )


@dataclass(frozen=True, slots=True)
class EraseSelection:
    sessions: list[str]
    user: UUID | None
    """The digest of the user whom the labels name, if that user has memories or crons of their own."""
    obstacles: list[str]
    """One for each session of somebody else's in which the labels' user or tenant took part."""
    not_reached: list[str]


async def to_erase(
    database: Database, namespace: str, ids: Sequence[object], labels: Mapping[str, Any] | None
) -> EraseSelection:
    wanted = selector(labels) or {}
    patient = database.with_timeout(LONG)
    obstacles = [
        f"{describe(wanted)} took part in session {escape_id(each.name)}, which is somebody "
        "else's; erase that one by its id, or remove the label from it with `store.label`"
        for each in (
            await label_repository.taken_part_in(patient, namespace, wanted) if wanted else ()
        )
    ]
    user = user_digest(namespace, wanted["user_id"]) if "user_id" in wanted else None
    not_reached = []
    if user and (made := await assistant_repository.made_by(database, user)):
        not_reached.append(
            "This user has made assistants, which others may be using. Delete those that should go "
            f"with DELETE /assistants/ID: {', '.join(map(str, made))}."
        )
    if user and not (await has_written(database, user) or await count_of_user(database, user)):
        user = None
    elif user and len(wanted) > 1:
        user = None
        not_reached.append(
            "The memories and crons of this user outside any session have no label but user_id. "
            "To remove them, erase by that label alone."
        )
    try:
        names = await selected(database, namespace, ids, labels)
    except NotFoundError:
        # Erasing only the memories would pass for success, while the user's sessions stay.
        if not (obstacles or (user and not await hides_user_labels(patient, namespace))):
            raise
        names = []
        not_reached.append(f"No session has the label {describe(wanted)}. {_ONLY_NAMED_LABELS}")
    names += await descendants(database, namespace, names)
    return EraseSelection(names, user, obstacles, not_reached)
