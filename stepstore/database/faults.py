"""Postgres failures, sorted into those worth another try and those that need a person."""

import ssl

import asyncpg
from sqlalchemy import exc

from stepstore._util.text import first_line
from stepstore.errors import (
    ConfigurationError,
    OverloadedError,
    StepstoreError,
    UnavailableError,
    VanishedError,
)

DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    exc.SQLAlchemyError,
)

# SQLSTATE prefixes that another connection may not meet: connection, read-only after a failover,
# idle-transaction timeout, deadlock, shutdown, and a prepared statement lost behind a pooler.
_TRANSIENT = ("08", "25006", "25P03", "40", "57", "26000")
# The server is up and has given up on the statement, so sending it again at once only adds load.
_OVERLOADS = {
    "57014": "Raise `statement_timeout` for this role, or find out who cancelled the statement.",
    "55P03": "Raise `lock_timeout` for this role, or end the transaction that holds the lock.",
    "25P04": "Raise `transaction_timeout` for this role.",
    "53": "Give the server more of what it lacks, or lower `pool_size`.",
    "58": "See the server's log.",
}
_REMEDIES = {
    "28P01": "Check the user and password in the database URL.",
    "28": "Check the user and `sslmode` in the database URL, and the server's access rules.",
    "3D000": "Create that database, or correct its name in the URL.",
    "42501": "Grant this role the privilege, or use a role that has it.",
    "42P07": "Give stepstore a schema of its own with `schema` or STEPSTORE_SCHEMA.",
}


def translate(error: BaseException, label: str) -> StepstoreError:
    while isinstance(error, exc.DBAPIError) and error.orig:
        error = error.orig.__cause__ or error.orig
    state = getattr(error, "sqlstate", None) or ""
    cause = "no answer in time" if isinstance(error, TimeoutError) else first_line(error)
    if state == "23503":
        return VanishedError(f"Postgres at {label} no longer has a row that was needed: {cause}.")
    # An option that asyncpg does not know goes to Postgres as a setting.
    unknown_option = state == "42704" and getattr(error, "severity_en", None) == "FATAL"
    if unknown_option or isinstance(
        error, ssl.SSLCertVerificationError | asyncpg.ClientConfigurationError
    ):
        return ConfigurationError(
            f"Cannot connect to Postgres at {label}: {cause}. Check the options in the URL."
        )
    if remedy := _remedy(_OVERLOADS, state):
        return OverloadedError(f"Postgres at {label} gave up: {cause}. {remedy}")
    # After a migration, asyncpg prepares a statement again by itself, except in a transaction.
    outdated = isinstance(error, asyncpg.InvalidCachedStatementError)
    if not state or outdated or state.startswith(_TRANSIENT):
        return UnavailableError(
            f"Cannot use Postgres at {label}: {cause}. "
            "Check that it is running, and that the database URL is right."
        )
    if remedy := _remedy(_REMEDIES, state):
        return ConfigurationError(f"Postgres at {label} refused: {cause}. {remedy}")
    return StepstoreError(f"Postgres at {label} refused a statement: {cause}.")


def _remedy(remedies: dict[str, str], state: str) -> str | None:
    return next((text for prefix, text in remedies.items() if state.startswith(prefix)), None)
