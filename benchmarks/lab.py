"""Gives each measurement an empty database and bucket, and runs its processes."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import asyncpg

from benchmarks.servers import Servers
from stepstore import Stepstore
from tests.support.servers import with_database

ROOT = Path(__file__).parents[1]
STEPLEDGER = "stepledger==0.1.2"
_STEPLEDGER_HOME = ROOT / ".venv-stepledger"
_JOB_SECONDS = 1800
TABLE_BYTES = """
SELECT coalesce(sum(pg_total_relation_size(relid)), 0)::bigint FROM pg_stat_user_tables
"""


async def fetch(url: str, query: str, *args: object) -> list[asyncpg.Record]:
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(query, *args)
    finally:
        await connection.close()


def _stepledger_program(name: str) -> Path:
    """stepledger pins an older Temporal SDK, so it has an environment of its own."""
    programs = _STEPLEDGER_HOME / "bin"
    if not (programs / "stepledger").exists():
        print(f"Installing {STEPLEDGER} in {_STEPLEDGER_HOME.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", _STEPLEDGER_HOME], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", STEPLEDGER], check=True)
    return programs / name


@dataclass
class Lab:
    servers: Servers
    data: str | None
    rounds: int
    quick: bool

    def scaled(self, full: int) -> int:
        return max(full // 10, 2) if self.quick else full

    @property
    def workloads(self) -> dict[str, int]:
        """The steps of each main workload that can run."""
        steps = {"chat": self.scaled(400), "research": self.scaled(80)}
        return steps if self.data else {"research": steps["research"]}

    async def sql(self, query: str, *args: object) -> list[asyncpg.Record]:
        return await fetch(self.servers.stack.database_url, query, *args)

    async def prepare(self) -> None:
        # Dead rows count as stored, and a vacuum in mid-run would make sizes a matter of luck.
        await self.sql("ALTER SYSTEM SET autovacuum = off")
        await self.sql("SELECT pg_reload_conf()")

    @asynccontextmanager
    async def arena(self, contender: str, copy_of: "Arena | None" = None) -> AsyncIterator["Arena"]:
        arena = Arena(self, contender, f"bench{uuid4().hex[:12]}")
        template = copy_of.name if copy_of else "template1"
        await self.sql(f"CREATE DATABASE {arena.name} TEMPLATE {template}")
        self.servers.s3.create_bucket(Bucket=arena.name)
        try:
            await arena.create_tables()
            yield arena
        finally:
            await self.sql(f"DROP DATABASE {arena.name} WITH (FORCE)")
            for page in arena.objects():
                keys = [{"Key": item["Key"]} for item in page]
                self.servers.s3.delete_objects(Bucket=arena.name, Delete={"Objects": keys})

    async def measure(self, contender: str, job: str = "agents", **settings: Any) -> dict:
        """One job on an empty store: its own figures, and the bytes that it left."""
        async with self.arena(contender) as arena:
            return await arena.run(job, **settings) | {"stored": await arena.stored()}

    async def compare(self, entries: dict[str, dict], rounds: int = 0) -> dict[str, list[dict]]:
        """Each entry's results. Every round runs all of them in turn."""
        results: dict[str, list[dict]] = {name: [] for name in entries}
        for _ in range(rounds or self.rounds):
            for name, settings in entries.items():
                results[name].append(await self.measure(**settings))
        return results


@dataclass
class Arena:
    lab: Lab
    contender: str
    name: str
    empty_bytes: int = 0

    @property
    def url(self) -> str:
        return with_database(self.lab.servers.stack.database_url, self.name)

    async def sql(self, query: str, *args: object) -> list[asyncpg.Record]:
        return await fetch(self.url, query, *args)

    async def create_tables(self) -> None:
        if self.contender.startswith("stepstore"):
            await Stepstore(self.url).migrate()
        elif self.contender == "stepledger":
            command = [_stepledger_program("stepledger"), "init-db", "--dsn", self.url]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        elif self.contender == "postgres-saver":
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

            async with AsyncPostgresSaver.from_conn_string(self.url) as saver:
                await saver.setup()
        self.empty_bytes = (await self.sql(TABLE_BYTES))[0][0]

    def objects(self) -> list[list[dict]]:
        pages = self.lab.servers.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [page["Contents"] for page in pages if "Contents" in page]

    async def stored(self) -> int:
        in_s3 = sum(item["Size"] for page in self.objects() for item in page)
        return (await self.sql(TABLE_BYTES))[0][0] - self.empty_bytes + in_s3

    async def run(self, job: str = "agents", **settings: Any) -> dict:
        async with self.beside(job, **settings) as result:
            pass
        return result

    @asynccontextmanager
    async def beside(self, job: str = "agents", **settings: Any) -> AsyncIterator[dict]:
        """Run a job during the block, which it sees end as its input closing. Yields its result,
        which has only its `pid` until then."""
        python = _stepledger_program("python") if self.contender == "stepledger" else sys.executable
        given = {"contender": self.contender, "url": self.url, "name": self.name}
        process = await asyncio.create_subprocess_exec(
            *(python, "-m", f"benchmarks.jobs.{job}"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.lab.servers.environment,
            cwd=ROOT,
            limit=2**24,
        )
        result: dict = {"pid": process.pid}
        try:
            async with asyncio.timeout(_JOB_SECONDS):
                line = json.dumps(given | {"data": self.lab.data} | settings)
                process.stdin.write(f"{line}\n".encode())
                await process.stdout.readline()  # It says when it is ready.
                yield result
                process.stdin.close()
                output = await process.stdout.read()
                if await process.wait():
                    raise RuntimeError(f"The {job} job of {self.contender} failed.")
                result |= json.loads(output.splitlines()[-1])
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
