"""Create the tables and views."""

from pathlib import Path

from alembic import context, op

from stepstore.database.pool import in_schema

revision = "0001"
down_revision = None


def upgrade() -> None:
    for part in ("tables", "views"):
        sql = Path(__file__).with_name(f"0001_{part}.sql").read_text(encoding="utf-8")
        op.execute(in_schema(sql, context.config.attributes["schema"]).rstrip().rstrip(";"))
