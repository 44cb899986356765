import asyncio
import re
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg
import pytest
from alembic.script import ScriptDirectory

from stepstore import Stepstore, migrations
from stepstore.database import Database
from stepstore.errors import ConfigurationError
from tests.infrastructure.usage import assert_round_trip, refusal
from tests.support.commands import stepstore_command
from tests.support.servers import Sql


@pytest.fixture
async def database_url(new_database):
    return await new_database("template0")


@pytest.fixture
async def role(stack, database_url, sql):
    """A role without privileges, and its URL."""
    name = f"role_{uuid4().hex}"
    await sql(f"CREATE ROLE {name} LOGIN PASSWORD 'hunter2'")
    yield name, f"postgresql://{name}:hunter2@{database_url.partition('@')[2]}"
    await sql(f"DROP OWNED BY {name} CASCADE")
    await sql(f"DROP ROLE {name}")


def dump(url):
    """Without the store's random id, and pg_dump's random key."""
    return re.sub(r"(?m)^([0-9a-f]{8}|\\(un)?restrict .*)$", "", Sql(url).dump().decode())


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_a_database_that_cannot_hold_all_text_is_refused(new_database, encoding):
    url = await new_database(f"template0 ENCODING '{encoding}'")
    with pytest.raises(ConfigurationError, match=f"{encoding}.*ENCODING 'UTF8'"):
        await Stepstore(url).migrate()


async def test_a_prepared_statement_outlasts_a_migration_that_adds_a_column(database_url, sql):
    await Stepstore(database_url).migrate()
    database = Database(database_url, "stepstore", pool_size=1)
    for columns in (["id"], ["id", "added"]):
        (row,) = await database.transact(lambda link: link.fetch("SELECT * FROM stepstore._store"))
        assert list(row.keys()) == columns
        await sql("ALTER TABLE stepstore._store ADD IF NOT EXISTS added text")
    await database.close()


def test_revisions_are_alembics_own():
    scripts = ScriptDirectory(str(Path(migrations.__file__).parent)).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == migrations.REVISIONS


@pytest.mark.parametrize("schema", ["stepstore", "Agent history-2"])
async def test_the_printed_sql_builds_the_same_schema(database_url, new_database, schema):
    by_hand = await new_database("template0")
    connection = await asyncpg.connect(by_hand)
    await connection.execute(migrations.migration_sql(schema))
    await connection.close()
    assert await Stepstore(database_url, schema=schema).migrate() is None
    assert dump(by_hand) == dump(database_url)
    assert await Stepstore(by_hand, schema=schema).migrate() == migrations.REVISIONS[-1]
    await assert_round_trip(by_hand, schema=schema)


async def test_an_existing_schema_needs_no_other_right_and_keeps_its_tables(role, sql):
    name, url = role
    await sql("CREATE SCHEMA app")
    await sql(f"GRANT USAGE, CREATE ON SCHEMA app TO {name}")
    for schema in ("app", "public"):
        await sql(f"CREATE TABLE {schema}.alembic_version AS SELECT 'theirs' AS version_num")
    elsewhere = (
        "SELECT oid FROM pg_class WHERE relnamespace::regnamespace::text NOT IN ('app', 'pg_toast') "
        "UNION ALL SELECT oid FROM pg_namespace UNION ALL SELECT oid FROM pg_extension ORDER BY 1"
    )
    before = await sql.column(elsewhere)
    await Stepstore(url, schema="app").migrate()
    await assert_round_trip(url, schema="app")
    assert await sql.column(elsewhere) == before
    for schema in ("app", "public"):
        assert await sql.column(f"SELECT * FROM {schema}.alembic_version") == ["theirs"]


async def test_a_role_that_may_not_create_the_schema_is_told(role):
    with pytest.raises(ConfigurationError, match=r"permission denied.*Grant this role"):
        await Stepstore(role[1]).migrate()


async def test_a_clash_of_names_changes_nothing(database_url, sql):
    await sql("CREATE TABLE public.sessions (id int)")
    before = dump(database_url)
    with pytest.raises(ConfigurationError, match=r"already exists.*schema of its own"):
        await Stepstore(database_url, schema="public").migrate()
    assert dump(database_url) == before


async def test_of_migrations_at_once_one_does_the_work(database_url):
    found = await asyncio.gather(*(Stepstore(database_url).migrate() for _ in range(4)))
    assert sorted(found, key=bool) == [None, *[migrations.REVISIONS[-1]] * 3]


async def test_two_migrate_commands_at_once_both_succeed(database_url):
    both = await asyncio.gather(*(stepstore_command(database_url, "migrate") for _ in range(2)))
    assert [finished.code for finished in both] == [0, 0], both
    await assert_round_trip(database_url)


async def test_a_missing_or_newer_schema_says_what_to_do(database_url, sql):
    secret = urlsplit(database_url).password
    assert "Run `stepstore migrate`" in await refusal(
        ConfigurationError, database_url, secret=secret
    )
    await Stepstore(database_url).migrate()
    await sql(f"UPDATE stepstore.{migrations.VERSION_TABLE} SET version_num = '9999'")
    await sql("UPDATE stepstore._compatibility SET oldest_revision = '9998'")
    assert "Upgrade the stepstore" in await refusal(ConfigurationError, database_url, secret=secret)
    with pytest.raises(ConfigurationError, match="newer than this code"):
        await Stepstore(database_url).migrate()


async def test_a_newer_schema_that_admits_this_code_is_used_and_left_alone(database_url, sql):
    await Stepstore(database_url).migrate()
    await sql(f"UPDATE stepstore.{migrations.VERSION_TABLE} SET version_num = '9999'")
    for table in await sql.column("SELECT tablename FROM pg_tables WHERE schemaname = 'stepstore'"):
        await sql(f"ALTER TABLE stepstore.{table} ADD added_later integer NOT NULL DEFAULT 7")
    before = dump(database_url)

    assert await Stepstore(database_url).migrate() == "9999"

    assert dump(database_url) == before
    await assert_round_trip(database_url)
