"""Postgres: URLs, the pool, timeouts, and the translation of its errors."""

from stepstore.database.pool import LONG, Connection, Database, Row

__all__ = ["LONG", "Connection", "Database", "Row"]
