"""Give each call of a graph a row, and a thread a queue of them. Give messages tables."""

from pathlib import Path

from alembic import context, op

revision = "0003"
down_revision = "0002"

_PARTS = (
    "agents",
    "usage",
    "graph_runs",
    "conversations",
    "search",
    "participants",
    "changes",
    "memories",
    "totals",
    "viewer",
    "server",
    "grants",
)


def upgrade() -> None:
    op.execute(f'SET LOCAL search_path = "{context.config.attributes["schema"]}"')
    for part in _PARTS:
        path = Path(__file__).with_name(f"0003_{part}.sql")
        op.execute(path.read_text(encoding="utf-8").rstrip().rstrip(";"))
