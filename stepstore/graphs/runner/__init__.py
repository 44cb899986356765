"""The worker's side of a run: LangGraph's loop, and the activities of its nodes."""

from stepstore.upstream import require, table

require(table.GRAPHS)
