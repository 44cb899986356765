"""`store.memories()`: a LangGraph Store in Postgres.

Retention uses `repository` and `sealing`, so those two import no LangGraph.
"""
