"""The schema's Alembic revisions. `migrate` runs the same SQL that `migration_sql` prints."""

import io
from pathlib import Path

from sqlalchemy import select

from stepstore.database import LONG, Connection, Database, tables
from stepstore.database.pool import check_schema_name
from stepstore.errors import ConfigurationError

REVISIONS = ("0001", "0002", "0003")
"""Oldest first. Listed here so that the check at start-up need not import Alembic."""
VERSION_TABLE = tables.version.name

# CREATE SCHEMA IF NOT EXISTS needs the right to create schemas even when this one exists.
_CREATE_SCHEMA = """DO $$ BEGIN
    IF to_regnamespace('"{0}"') IS NULL THEN CREATE SCHEMA "{0}"; END IF;
END $$;

"""


def migration_sql(schema: str = "stepstore", after: str | None = None) -> str:
    """The SQL that brings a schema from the revision `after`, or from nothing, up to date."""
    from alembic import command
    from alembic.config import Config

    if after is not None and after not in REVISIONS:
        raise ConfigurationError(f"Unknown revision {after!r}. Known: {', '.join(REVISIONS)}.")
    output = io.StringIO()
    config = Config(output_buffer=output, attributes={"schema": check_schema_name(schema)})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, f"{after}:head" if after else "head", sql=True)
    return _CREATE_SCHEMA.format(schema) + output.getvalue()


async def migrate(database: Database) -> str | None:
    """Bring the schema up to date, and return the revision that it was at."""

    async def upgrade(connection: Connection) -> str | None:
        await connection.fetch(
            "SELECT pg_advisory_xact_lock(hashtext('stepstore migrate'), hashtext(:schema))",
            schema=database.schema,
        )
        revision = await _revision(connection, database)
        if _is_behind(revision):
            await connection.script(migration_sql(database.schema, revision))
        return revision

    return await database.with_timeout(LONG).transact(upgrade)


async def current_revision(database: Database) -> str | None:
    return await database.transact(lambda connection: _revision(connection, database))


async def require_current(database: Database) -> str:
    """The schema's revision, which may be a later one that still admits this code."""
    revision = await current_revision(database)
    if revision is None or _is_behind(revision):
        state = f"is at the old revision {revision}" if revision else "has not been set up"
        raise ConfigurationError(
            f"The schema {database.schema!r} in {database.label} {state}. Run `stepstore migrate`."
        )
    return revision


def _is_behind(revision: str | None) -> bool:
    return revision is None or revision in REVISIONS[:-1]


async def _revision(connection: Connection, database: Database) -> str | None:
    encoding = await connection.value("SELECT current_setting('server_encoding')")
    if encoding != "UTF8":  # jsonb would refuse a step, and text an id, with other characters.
        raise ConfigurationError(
            f"{database.label} has the encoding {encoding}, which cannot hold all text. "
            "Create a database with ENCODING 'UTF8' TEMPLATE template0."
        )
    if not await connection.fetch(
        "SELECT FROM pg_tables WHERE schemaname = :schema AND tablename = :table",
        schema=database.schema,
        table=VERSION_TABLE,
    ):
        return None
    revision: str | None = await connection.value(select(tables.version.c.version_num))
    if revision and revision not in REVISIONS:
        oldest = await connection.value(select(tables.compatibility.c.oldest_revision))
        if oldest not in REVISIONS:
            raise ConfigurationError(
                f"The schema {database.schema!r} in {database.label} is at revision {revision}, "
                f"which is newer than this code and needs code that knows revision {oldest}. "
                "Upgrade the stepstore package."
            )
    return revision
