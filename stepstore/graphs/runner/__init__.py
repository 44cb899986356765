"""The worker's side of a run: LangGraph's loop, and the activities of its nodes."""

from stepstore.upstream import langgraph, require, temporal

require([*langgraph.PRIVATE_NAMES["graphs"], *temporal.PRIVATE_NAMES["graphs"]])
