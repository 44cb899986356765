"""What the parts of `store.history` share."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from stepstore._util.times import parse_time
from stepstore.database import Database
from stepstore.history.exact import ExactValues
from stepstore.sessions import repository as sessions
from stepstore.sessions.records import SessionRef
from stepstore.sessions.registry import unknown_session
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader

Moment = datetime | date | timedelta | str
"""A time, the start of a day in UTC, a duration ago, or any of those as text."""

_READ_SECONDS = 60.0


class Reads(ExactValues):
    def __init__(
        self,
        database: Database,
        reader: BlobReader,
        converters: Converters,
        namespace_or_default: Callable[[str | None], str],
    ) -> None:
        super().__init__(reader, converters)
        self._database = database.with_timeout(_READ_SECONDS)
        self._namespace_or_default = namespace_or_default

    async def _find(self, session_id: object, namespace: str | None) -> SessionRef:
        namespace = self._namespace_or_default(namespace)
        found = await sessions.find(self._database, namespace, str(session_id))
        if found and found.is_session:
            return found
        raise unknown_session(session_id, namespace)


def as_time(given: Moment | None) -> datetime | None:
    if isinstance(given, timedelta):
        return datetime.now(UTC) - given
    if isinstance(given, datetime):
        return given if given.tzinfo else given.replace(tzinfo=UTC)
    return None if given is None else parse_time(str(given))
