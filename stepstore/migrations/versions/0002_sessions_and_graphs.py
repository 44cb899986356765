"""Give each table one owner, and add what safe defaults, compiled graphs and conversations need."""

from pathlib import Path

from alembic import context, op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.execute(f'SET LOCAL search_path = "{context.config.attributes["schema"]}"')
    for name in ("0002_tables.sql", "0002_views.sql"):
        path = Path(__file__).with_name(name)
        op.execute(path.read_text(encoding="utf-8").rstrip().rstrip(";"))
