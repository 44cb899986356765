"""The two LangGraph checkpointers, the threads that they share, and `once`."""
