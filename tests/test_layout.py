"""The rules in CONTRIBUTING.md that a program can check."""

import ast
import inspect
import re

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

import stepstore
from stepstore.database import tables
from tests.infrastructure import schema
from tests.support.commands import ROOT

SOURCE = ROOT / "stepstore"
OWNERS = {table.name: table.info["owner"] for table in tables.metadata.tables.values()}
VARIABLES = {name: t.name for name, t in vars(tables).items() if isinstance(t, tables.Table)}
CATALOG = """
SELECT c.relname || ': ' || concat_ws(' ', a.attname, format_type(a.atttypid, NULL), a.attnotnull,
    a.attidentity, a.attcollation::regcollation, pg_get_expr(d.adbin, d.adrelid))
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (c.oid, a.attnum)
WHERE c.relnamespace = 'stepstore'::regnamespace AND c.relkind = 'r' AND c.relname !~ 'version'
UNION ALL SELECT conrelid::regclass || ': ' || pg_get_constraintdef(oid) FROM pg_constraint
WHERE connamespace = 'stepstore'::regnamespace
UNION ALL SELECT regexp_replace(indexdef, 'INDEX \\S+', 'INDEX') FROM pg_indexes
WHERE schemaname = 'stepstore'
"""


def modules():
    return [path for path in SOURCE.rglob("*.py") if "versions" not in path.parts]


def tables_written_by(source):
    yield from re.findall(r"(?:INSERT INTO|UPDATE|DELETE FROM|LOCK TABLE) \$(\w+)", source)
    tree = ast.parse(source)
    # In `for table in (a, b): delete(table)`, the name stands for each of them.
    loops = {
        ast.unparse(node.target): list(map(ast.unparse, node.iter.elts))
        for node in ast.walk(tree)
        if isinstance(node, ast.For) and isinstance(node.iter, ast.Tuple)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("insert", "update", "delete"):
            name = ast.unparse(node.args[0]).removeprefix("tables.") if node.args else ""
            yield from (VARIABLES[each] for each in loops.get(name, [name]) if each in VARIABLES)


def has_sql(source):
    return re.search(r"\b(SELECT|INSERT INTO|DELETE FROM) |\.(fetch|exists|column)\(select", source)


def test_only_its_owner_writes_a_table():
    written = {
        (table, path.relative_to(SOURCE).parts[0])
        for path in modules()
        for table in tables_written_by(path.read_text())
    }
    assert {(table, package) for table, package in written if OWNERS[table] != package} == set()
    # Users fill the first, and migrations the others.
    unwritten = {"model_prices", "_store", "_compatibility", "_stepstore_version"}
    assert {table for table, _ in written} >= OWNERS.keys() - unwritten


def test_sql_stays_in_repository_modules():
    with_sql = {path.relative_to(SOURCE) for path in modules() if has_sql(path.read_text())}
    elsewhere = {
        str(path)
        for path in with_sql
        if not path.name.endswith(("repository.py", "queries.py")) and path.parts[0] != "database"
    }
    # The demo only prints a query for the user to try.
    assert elsewhere == {
        "migrations/__init__.py",
        "cli/demo.py",
    }


def test_schema_sql_shows_what_the_migrations_build(database_url):
    assert schema.FILE.read_text() == schema.current(database_url), schema.__doc__


async def test_the_migrations_build_exactly_the_declared_tables(new_database, sql):
    declared = type(sql)(await new_database("template0"))
    await declared("CREATE SCHEMA stepstore")
    # An index calls these, and tables.py declares only tables.
    buckets = ["_buckets(text[])", "_name_buckets(text)", "_word_buckets(int[])"]
    for name, kind in {"_label_terms(jsonb)": "text[]", **dict.fromkeys(buckets, "int[]")}.items():
        body = f"IMMUTABLE LANGUAGE sql RETURN NULL::{kind}"
        await declared(f"CREATE FUNCTION stepstore.{name} RETURNS {kind} {body}")
    engine = create_async_engine(declared.url.replace("postgresql:", "postgresql+asyncpg:"))
    async with engine.begin() as connection:
        await connection.run_sync(tables.metadata.create_all)
    await engine.dispose()
    assert sorted(await sql.column(CATALOG)) == sorted(await declared.column(CATALOG))
    views = await sql.column("SELECT viewname FROM pg_views WHERE schemaname = 'stepstore'")
    assert sorted(views) == sorted(tables.VIEWS)


@pytest.mark.parametrize("name", stepstore.__all__)
def test_every_public_class_and_argument_has_a_docstring(name):
    public = getattr(stepstore, name)
    if not (inspect.isclass(public) or inspect.isfunction(public)):
        return
    assert public.__doc__ and not public.__doc__.startswith(f"{name}(")
    if name not in ("Stepstore", "History", "WorkflowSaver", "StepCache") and inspect.isclass(
        public
    ):
        return
    functions = (
        [public] if inspect.isfunction(public) else dict(inspect.getmembers(public)).values()
    )
    for function in filter(inspect.isfunction, functions):
        is_own = name in ("Stepstore", "History") and not function.__name__.startswith("_")
        if function is public or function.__name__ == "__init__" or is_own:
            if name == "History" and function.__name__ == "__init__":
                continue  # Only the store makes one.
            assert function.__doc__ or function.__name__ == "__init__", function
            told = f"{public.__doc__} {function.__doc__}"
            for argument in set(inspect.signature(function).parameters) - {"self"}:
                assert re.search(rf"`{argument}\b|\b{argument}:", told), (function, argument)
