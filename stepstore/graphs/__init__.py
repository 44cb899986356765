"""Runs compiled LangGraph graphs on Temporal: nodes as activities, remote calls and streams."""

from stepstore.upstream import langgraph, require, temporal

require([*langgraph.PRIVATE_NAMES["graphs"], *temporal.PRIVATE_NAMES["graphs"]])
