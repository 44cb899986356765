"""Runs SQL on a pooled connection, within a time limit.

Statements are plain SQL with `:name` parameters, written for the schema `stepstore`. SQLAlchemy
owns the pool and compiles each statement once; it then runs directly on the asyncpg connection,
because two statements sit on the path of every step.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import asyncpg
from sqlalchemy import text
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from stepstore.database.faults import DRIVER_ERRORS, translate
from stepstore.database.urls import label_of, parse_url
from stepstore.errors import ConfigurationError, UnavailableError

T = TypeVar("T")
Row: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any] | None

SHORT = 8.0
"""Seconds for an everyday statement: less than the ten that a workflow task has."""
LONG = 3600.0
"""Seconds for a statement that may read a whole table."""
_CANCEL_SECONDS = 2.0

_DIALECT = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# The timeout frees the locks of a process that froze in mid-transaction.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout='20s'"


def seconds_for(size: int) -> float:
    """The time limit of a statement that carries this many bytes."""
    return SHORT + size / 2e6


def in_schema(sql: str, schema: str) -> str:
    return sql.replace("stepstore.", f'"{schema}".')


def check_schema_name(schema: str) -> str:
    if not re.fullmatch(r"\w[\w -]*", schema) or len(schema.encode()) > 63:
        raise ConfigurationError(
            f"The schema name {schema!r} must be 1 to 63 letters, digits, spaces, _ or -."
        )
    return schema


@lru_cache(maxsize=1024)
def _compile(sql: str, schema: str) -> tuple[str, list[str]]:
    compiled = text(in_schema(sql, schema)).compile(dialect=_DIALECT)
    return compiled.string, getattr(compiled, "positiontup", None) or []


class Connection:
    def __init__(self, driver: asyncpg.Connection, schema: str) -> None:
        self._driver = driver
        self._schema = schema

    async def fetch(self, sql: str, params: Params = None) -> list[Row]:
        statement, names = _compile(sql, self._schema)
        values = [(params or {})[name] for name in names]
        return list(await self._driver.fetch(statement, *values))

    async def script(self, sql: str) -> None:
        await self._driver.execute(sql)


class Database:
    def __init__(self, source: str | AsyncEngine, schema: str, pool_size: int) -> None:
        self.schema = check_schema_name(schema)
        self._pool_size = pool_size
        self._opening = asyncio.Lock()
        self._abandoning: set[asyncio.Task[None]] = set()
        if isinstance(source, AsyncEngine):
            if source.dialect.driver != "asyncpg":
                raise ConfigurationError("The engine must use postgresql+asyncpg://.")
            self._address = None
            self._engine: AsyncEngine | None = source
            self.label = label_of(source.url)
        else:
            self._address = parse_url(source)
            self._engine = None
            self.label = self._address.label

    async def close(self) -> None:
        """Close the pool, unless it is the user's own."""
        if self._abandoning:
            await asyncio.wait(self._abandoning)
        if self._address and self._engine:
            engine, self._engine = self._engine, None
            await engine.dispose()

    async def fetch(self, sql: str, params: Params = None, seconds: float = SHORT) -> list[Row]:
        """Run one statement, which commits by itself and must be safe to repeat."""
        return await self._run(lambda connection: connection.fetch(sql, params), seconds)

    async def one(self, sql: str, params: Params = None, seconds: float = SHORT) -> Row:
        """The first row of `fetch`, or None."""
        return next(iter(await self.fetch(sql, params, seconds)), None)

    async def transact(
        self, work: Callable[[Connection], Awaitable[T]], seconds: float = SHORT
    ) -> T:
        """Run `work` in one transaction. It must be safe to repeat."""

        async def wrapped(connection: Connection) -> T:
            await connection.script(_BEGIN)
            result = await work(connection)
            await connection.script("COMMIT")
            return result

        return await self._run(wrapped, seconds)

    async def _run(self, work: Callable[[Connection], Awaitable[T]], seconds: float) -> T:
        # After a restart or a failover every pooled connection is stale, and each shows it only
        # when used. So go on until one works, or a new one cannot be made.
        stale_allowed = self._pool_size
        while True:
            connected = False
            try:
                async with asyncio.timeout(seconds), self._connection() as connection:
                    connected = True
                    return await work(connection)
            except DRIVER_ERRORS as error:
                fault = translate(error, self.label)
                stale = connected and not isinstance(error, TimeoutError)
                if not (stale and type(fault) is UnavailableError and stale_allowed):
                    raise fault from error
                stale_allowed -= 1

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        engine = self._engine or await self._open()
        pooled = await engine.connect()
        driver: Any = (await pooled.get_raw_connection()).driver_connection
        try:
            yield Connection(driver, self.schema)
        except asyncio.CancelledError:
            # In a task of its own, because the caller's time is up.
            task = asyncio.create_task(_abandon(pooled, driver))
            self._abandoning.add(task)
            task.add_done_callback(self._abandoning.discard)
            raise
        except BaseException:
            await _discard(pooled, driver)
            raise
        await pooled.close()

    async def _open(self) -> AsyncEngine:
        async with self._opening:
            if self._engine is None:
                assert self._address
                self._engine = create_async_engine(
                    "postgresql+asyncpg://",
                    connect_args=await _tuned(self._address.connect_args),
                    pool_size=self._pool_size,
                    max_overflow=0,
                    pool_use_lifo=True,
                    pool_reset_on_return=None,
                )
            return self._engine


async def _discard(pooled: AsyncConnection, driver: asyncpg.Connection) -> None:
    # Dropping the socket cannot hang as a ROLLBACK can, and it leaves no transaction open and no
    # read-only connection in the pool.
    driver.terminate()
    try:
        await pooled.invalidate()
    finally:
        await pooled.close()


async def _abandon(pooled: AsyncConnection, driver: asyncpg.Connection) -> None:
    """Discard a connection whose statement may still be running."""
    # A busy backend does not notice a closed socket, and would keep its locks. asyncpg is sending
    # it a cancel request, which closing would call off, and which any next statement waits for.
    try:
        with suppress(*DRIVER_ERRORS):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await driver.execute("SELECT")
    finally:
        await _discard(pooled, driver)


async def _tuned(connect_args: dict[str, Any]) -> dict[str, Any]:
    """Keep prepared statements on a direct connection, and do without them behind a pooler."""
    probe = await asyncpg.connect(**connect_args, statement_cache_size=0)
    try:
        # A pooler has no one backend to name, so it greets a client with a made-up process id.
        direct = await probe.fetchval("SELECT pg_backend_pid()") == probe.get_server_pid()
        await probe.close()
    finally:
        probe.terminate()
    if direct:
        return {**connect_args, "server_settings": {"jit": "off"}}
    return {
        **connect_args,
        "statement_cache_size": 0,
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": lambda: "",
    }
