"""Postgres failures, sorted into those worth another try and those that need a person."""

import ssl

import asyncpg
from sqlalchemy import exc

from stepstore.errors import ConfigurationError, StepstoreError, UnavailableError, VanishedError
from stepstore.text import first_line

DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    exc.SQLAlchemyError,
)

# SQLSTATE prefixes: connection, read-only after a failover, idle-transaction timeout, deadlock,
# resources, lock timeout, shutdown, I/O, and a prepared statement lost behind a pooler.
_TRANSIENT = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58", "26000")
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
    # After a migration, asyncpg prepares a statement again by itself, except in a transaction.
    outdated = isinstance(error, asyncpg.InvalidCachedStatementError)
    if not state or outdated or state.startswith(_TRANSIENT):
        return UnavailableError(
            f"Cannot use Postgres at {label}: {cause}. "
            "Check that it is running, and that the database URL is right."
        )
    remedy = next((text for prefix, text in _REMEDIES.items() if state.startswith(prefix)), None)
    if remedy:
        return ConfigurationError(f"Postgres at {label} refused: {cause}. {remedy}")
    return StepstoreError(f"Postgres at {label} refused a statement: {cause}.")
