"""Alembic's entry point. It only ever renders SQL; `migrate` runs that under a lock."""

from alembic import context

from stepstore.migrations import VERSION_TABLE

context.configure(
    dialect_name="postgresql",
    dialect_opts={"paramstyle": "named"},
    literal_binds=True,
    transactional_ddl=False,
    version_table=VERSION_TABLE,
    version_table_schema=context.config.attributes["schema"],
)
context.run_migrations()
