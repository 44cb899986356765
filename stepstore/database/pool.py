"""Runs statements on pooled connections, within a time limit.

SQLAlchemy owns the pool and compiles the statements. They then run directly on the asyncpg
connection, because two of them sit on the path of every step.
"""

import asyncio
import copy
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import asyncpg
from sqlalchemy import Engine, NullPool, Pool
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from stepstore.database.event_loop import LoopOwner
from stepstore.database.faults import DRIVER_ERRORS, translate
from stepstore.database.retries import RETRY_TIMEOUT, Cache, retrying
from stepstore.database.statements import Statement, compile_statement
from stepstore.database.urls import label_of, parse_url
from stepstore.errors import ConfigurationError, UnavailableError

T = TypeVar("T")
C = TypeVar("C", bound=Cache)
Row: TypeAlias = asyncpg.Record
"""Only repository modules handle these. They return typed records."""

SHORT = 8.0
"""Seconds for an everyday statement: less than the ten that a workflow task has."""
LONG = 3600.0
"""Seconds for a statement that may read a whole table."""
_CANCEL_SECONDS = 2.0

# The timeout frees the locks of a process that froze in mid-transaction.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout='20s'"

_DISPOSE = (
    "Make an engine and a Stepstore for each event loop, or `await engine.dispose()` before the "
    "first loop ends."
)
# A user's engine keeps its connections when a store closes. Disposing of it gives it a new pool.
_owners_of_engines: WeakKeyDictionary[Pool, LoopOwner] = WeakKeyDictionary()


def seconds_for(size: int) -> float:
    """The time limit of a statement that carries this many bytes."""
    return SHORT + size / 2e6


def in_schema(sql: str, schema: str) -> str:
    """Revision 0001, which is never edited, picks its schema with this."""
    return sql.replace("stepstore.", f'"{schema}".')


def check_schema_name(schema: str) -> str:
    if not re.fullmatch(r"\w[\w -]*", schema) or len(schema.encode()) > 63:
        raise ConfigurationError(
            f"The schema name {schema!r} must be 1 to 63 letters, digits, spaces, _ or -."
        )
    return schema


class Executor:
    """Runs statements: a `Database` each by itself, and a `Connection` in its transaction."""

    async def fetch(self, statement: Statement, /, **params: Any) -> list[Row]:
        raise NotImplementedError

    async def one(self, statement: Statement, /, **params: Any) -> Row | None:
        return next(iter(await self.fetch(statement, **params)), None)

    async def exists(self, statement: Statement, /, **params: Any) -> bool:
        return bool(await self.fetch(statement, **params))

    async def column(self, statement: Statement, /, **params: Any) -> list[Any]:
        return [row[0] for row in await self.fetch(statement, **params)]

    async def value(self, statement: Statement, /, **params: Any) -> Any:
        """The first column of the first row, or None."""
        return next(iter(await self.column(statement, **params)), None)

    async def pages(self, sql: str, start: Any, /, **params: Any) -> AsyncIterator[list[Row]]:
        """Repeat a query that orders by its first column and resumes at `:after`."""
        while page := await self.fetch(sql, after=start, **params):
            yield page
            start = page[-1][0]

    async def now(self) -> datetime:
        """Postgres's clock, which every process of a store shares."""
        now: datetime = await self.value("SELECT clock_timestamp()")
        return now


class Connection(Executor):
    def __init__(self, driver: asyncpg.Connection, schema: str) -> None:
        self._driver = driver
        self._schema = schema

    async def fetch(self, statement: Statement, /, **params: Any) -> list[Row]:
        return await self.send(*compile_statement(statement, self._schema, params))

    async def send(self, sql: str, values: list[Any]) -> list[Row]:
        rows: list[Row] = await self._driver.fetch(sql, *values)
        return rows

    async def script(self, sql: str) -> None:
        await self._driver.execute(sql)


@dataclass(frozen=True, slots=True)
class ServerInfo:
    version: int
    read_only: bool
    durable: bool


class Database(Executor):
    """Any statement may be sent again after a lost connection, so it must be safe to repeat."""

    def __init__(self, source: str | AsyncEngine, schema: str, pool_size: int) -> None:
        self.schema = check_schema_name(schema)
        self._source = source
        self._pool = _Pool(source, schema, pool_size)
        self.label = self._pool.label
        self._made_engine: AsyncEngine | None = None
        self._seconds = SHORT
        self._caches: list[Cache] = []

    def with_timeout(self, seconds: float) -> Self:
        """The same database, with another time limit for each statement or transaction."""
        other = copy.copy(self)
        other._seconds = seconds
        return other

    def for_another_loop(self) -> "Database":
        """The same database, with a connection of its own. The caller closes it."""
        if isinstance(self._source, str):
            return Database(self._source, self.schema, pool_size=1)
        # A new pool connects as the user's own does, with the same arguments and listeners.
        given = self._source.sync_engine
        engine = AsyncEngine(Engine(given.pool.recreate(), given.dialect, given.url))
        other = Database(engine, self.schema, pool_size=1)
        other._made_engine = engine
        return other

    async def close(self) -> None:
        await self._pool.close()
        if self._made_engine:
            await self._made_engine.dispose()

    def check_loop(self, *, closing: bool = False) -> None:
        """Raise if the connections belong to another event loop.

        Once that loop has ended, any loop may do the `closing`.
        """
        if not (closing and self._pool.owner().is_gone):
            self._pool.claim()

    async def fetch(self, statement: Statement, /, **params: Any) -> list[Row]:
        sql, values = compile_statement(statement, self.schema, params)
        return await self._pool.run(lambda connection: connection.send(sql, values), self._seconds)

    async def transact(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work` in one transaction."""

        async def wrapped(connection: Connection) -> T:
            await connection.script(_BEGIN)
            result = await work(connection)
            await connection.script("COMMIT")
            return result

        return await self._pool.run(wrapped, self._seconds)

    async def with_retries(
        self, work: Callable[[], Awaitable[T]], seconds: float = RETRY_TIMEOUT
    ) -> T:
        """Repeat `work` through outages of Postgres or S3, for about `seconds`."""
        return await retrying(work, seconds, on_stale=self.clear_caches)

    def cached(self, cache: C) -> C:
        """Register a cache of rows. It is cleared when retention turns out to have deleted one."""
        self._caches.append(cache)
        return cache

    def clear_caches(self) -> None:
        for cache in self._caches:
            cache.clear()

    async def server_info(self) -> ServerInfo:
        (row,) = await self.fetch(
            "SELECT CAST(current_setting('server_version_num') AS int) / 10000, "
            "current_setting('transaction_read_only') = 'on', "
            "current_setting('synchronous_commit') <> 'off'"
        )
        return ServerInfo(*row)

    async def may_write(self) -> bool:
        return not await self.exists(
            "SELECT FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege "
            "WHERE NOT has_table_privilege('$_blob', privilege)"
        )

    async def table_sizes(self, pattern: str) -> list[int]:
        """The bytes of each table in the schema whose name matches, with its indexes."""
        return await self.column(
            "SELECT pg_total_relation_size(c.oid) "
            "FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace "
            "WHERE n.nspname = :schema AND c.relkind = 'r' AND c.relname ~ :pattern",
            schema=self.schema,
            pattern=pattern,
        )


class _Pool:
    def __init__(self, source: str | AsyncEngine, schema: str, size: int) -> None:
        self._schema = schema
        self._size = size
        self._free()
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

    def _free(self) -> None:
        """Let any event loop have the pool next."""
        self._owner = LoopOwner()
        self._opening = asyncio.Lock()
        self._abandoning: set[asyncio.Task[None]] = set()

    def owner(self) -> LoopOwner:
        if self._address or not self._engine:
            return self._owner
        pool = self._engine.pool
        if isinstance(pool, NullPool):  # It keeps no connection, so every loop may use it.
            return LoopOwner()
        return _owners_of_engines.setdefault(pool, LoopOwner(_DISPOSE))

    def claim(self) -> None:
        if self._engine is None and self._owner.is_gone:  # That loop never got a connection.
            self._free()
        self.owner().claim()

    async def close(self) -> None:
        """Close the engine, unless it is the user's own."""
        if not (is_gone := self.owner().is_gone):
            self.claim()
            if self._abandoning:
                await asyncio.wait(self._abandoning)
        engine = self._engine
        self._free()
        if self._address and engine:
            self._engine = None
            await engine.dispose(close=not is_gone)

    async def run(self, work: Callable[[Connection], Awaitable[T]], seconds: float) -> T:
        self.claim()
        # After a restart or a failover every pooled connection is stale, and each shows it only
        # when used. So go on until one works, or a new one cannot be made.
        stale_allowed = self._size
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
            yield Connection(driver, self._schema)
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
                    pool_size=self._size,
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
