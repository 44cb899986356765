"""Postgres: the declared tables, the pool, units of work, and the translation of its errors."""

from stepstore.database.pool import LONG, Connection, Database, Executor, Row
from stepstore.database.unit_of_work import UnitOfWork

__all__ = ["LONG", "Connection", "Database", "Executor", "Row", "UnitOfWork"]
