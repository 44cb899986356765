"""Database URLs, in the forms that providers hand out."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from stepstore.errors import ConfigurationError

_FORM = (
    "Write it as postgresql://user:password@host:5432/database, "
    "with any @ / ? # or % in the password percent-encoded."
)
_CONNECT_SECONDS = 5.0
# Only the value of an option may hold a further @.
_SECOND_AT = r"^[^?]*@[^?]*@|^[^=]*@[^=]*@"

# libpq takes a list of servers, for failover. SQLAlchemy reads one only as the option `host`.
_SERVER = r"(?:\[[\w:]+\]|[\w.-]+)(?::\d{1,5})?"
_HOST_LIST = re.compile(
    rf"^([\w+]+://(?:[^@]*@)?)({_SERVER}(?:,{_SERVER})+)(?:/([^?@]*))?(?:\?([^@]*))?$"
)


@dataclass(frozen=True)
class Address:
    label: str
    """Names the database in messages. It never holds the password."""
    connect_args: dict[str, Any] = field(repr=False)


def label_of(url: URL) -> str:
    host = url.query.get("host") or url.host or "localhost"
    return f"{host}{f':{url.port}' if url.port else ''}/{url.database or ''}"


def parse_url(text: str) -> Address:
    text = text.strip()
    # A second @ means a password that was not encoded. Parsing on would put part of it in the
    # host name, and so in error messages.
    if not re.match(r"postgres(ql)?(\+\w+)?://", text, re.I) or re.search(_SECOND_AT, text):
        raise ConfigurationError(f"The database URL is not a valid Postgres URL. {_FORM}")
    try:
        url = make_url(_HOST_LIST.sub(r"\1/\3?host=\2&\4", text))
        query = {name: values[-1] for name, values in url.normalized_query.items()}
        timeout = float(query.pop("connect_timeout", 0)) or _CONNECT_SECONDS
        ports = query.get("port", str(url.port or 5432))
        if not all(0 < int(port) < 65536 for port in ports.split(",")):
            raise ValueError
    except (ArgumentError, ValueError):
        raise ConfigurationError(f"The database URL cannot be read. {_FORM}") from None

    for option in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
        if option in query and not os.access(query[option], os.R_OK):
            raise ConfigurationError(
                f"Cannot read the file {query[option]!r}. Correct `{option}` in the database URL."
            )
    if "ssl" in query:
        mode = query.pop("ssl")
        query.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
    if query.get("gssencmode") == "require":
        raise ConfigurationError("asyncpg has no GSSAPI encryption. Use `sslmode=require` instead.")
    if query.get("channel_binding") == "require":  # libpq would then connect only over TLS.
        query.setdefault("sslmode", os.environ.get("PGSSLMODE") or "require")
    query.setdefault("application_name", "stepstore")
    # asyncpg would send these options of other clients to Postgres as unknown settings.
    for foreign in ("channel_binding", "gssencmode", "pgbouncer", "prepared_statement_cache_size"):
        query.pop(foreign, None)
    query = {name: value for name, value in query.items() if not name.startswith("keepalives")}
    host, port = url.host, url.port
    if "host" in query:  # libpq lets this option win, and asyncpg reads it only if it is alone.
        query |= {"port": ports} if port else {}
        host = port = None
    plain = URL.create("postgresql", url.username, url.password, host, port, url.database, query)
    dsn = plain.render_as_string(hide_password=False)
    return Address(label_of(url), {"dsn": dsn, "timeout": timeout})
