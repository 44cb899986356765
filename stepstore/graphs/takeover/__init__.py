"""All that knows release 0.2's graphs, whose workflows ran LangGraph's loop and cannot replay."""
