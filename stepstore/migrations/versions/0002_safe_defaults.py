"""Add what safe defaults need."""

from pathlib import Path

from alembic import context, op

from stepstore.database.pool import in_schema

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for path in sorted(Path(__file__).parent.glob("0002_*.sql")):
        sql = path.read_text(encoding="utf-8")
        op.execute(in_schema(sql, context.config.attributes["schema"]).rstrip().rstrip(";"))
