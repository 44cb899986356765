"""A write that spans packages, in one atomic statement and so one round trip."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from stepstore.database.pool import Executor, Row

IF_ALLOWED = "EXISTS (SELECT FROM allowed)"
"""True in a part unless the unit's guard has returned no row."""


class UnitOfWork:
    """Each table's owner adds its own part, which becomes a named `WITH` query.

    All parts see the database as it was before the statement, and each other only by name. A
    parameter is private to its part.
    """

    def __init__(self) -> None:
        self._parts = {"required": "SELECT", "allowed": "SELECT FROM required"}
        self._questions: dict[str, str] = {}
        self._answers: Row
        self._callbacks: list[Callable[[], None]] = []
        self._params: dict[str, Any] = {}

    def add(self, name: str, sql: str, /, **params: Any) -> None:
        self._parts[name] = sql
        self._bind(name, params)

    def guard(self, sql: str, /, **params: Any) -> None:
        """Unless this returns a row, the parts that test IF_ALLOWED do nothing."""
        self.add("allowed", sql, **params)

    def require(self, sql: str, /, **params: Any) -> None:
        """Like `guard`, but a guard may be added that selects from `required`."""
        self.add("required", sql, **params)

    def ask(self, name: str, condition: str, /, **params: Any) -> None:
        """Have the statement also test a condition, which `is_true` then tells."""
        self._questions[name] = condition
        self._bind(name, params)

    def on_commit(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    async def commit(self, executor: Executor) -> None:
        sql = _statement(tuple(self._parts.items()), tuple(self._questions.items()))
        (self._answers,) = await executor.fetch(sql, **self._params)
        for callback in self._callbacks:
            callback()

    def is_true(self, name: str) -> bool:
        """The answer to a question, or for "allowed" whether the guard returned a row."""
        return bool(self._answers.get(name))

    def _bind(self, part: str, params: dict[str, Any]) -> None:
        self._params.update({f"{part}_{name}": value for name, value in params.items()})


@lru_cache(maxsize=256)
def _statement(parts: tuple[tuple[str, str], ...], questions: tuple[tuple[str, str], ...]) -> str:
    def private(name: str, sql: str) -> str:
        return re.sub(r"(?<![:\w]):(?=[a-z])", f":{name}_", sql)

    queries = ", ".join(f"{name} AS ({private(name, sql)})" for name, sql in parts)
    columns = "".join(f", {private(name, sql)} AS {name}" for name, sql in questions)
    return f"WITH {queries} SELECT {IF_ALLOWED} AS allowed{columns}"
