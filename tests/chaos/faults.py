"""The faults. Each does its damage, repairs it, and returns the ids of the runs that it hit."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass
from random import Random

from stepstore.local import LocalStack
from tests.chaos.agent import TIMEOUT
from tests.chaos.fleet import WorkerProcess
from tests.chaos.journal import Journal
from tests.chaos.worker import S3_DELAY, Trap
from tests.support.proxy import S3Proxy, s3_error
from tests.support.servers import Sql


async def until(check):
    """Unbounded: the run as a whole has a deadline."""
    while not check():
        await asyncio.sleep(0.05)


@dataclass
class Faults:
    stack: LocalStack
    proxy: S3Proxy
    workers: list[WorkerProcess]
    journal: Journal
    rng: Random
    outage: float

    async def kill(self):
        return await self._kill(Trap.DIE_IN_NODE)

    async def kill_after_step(self):
        return await self._kill(Trap.DIE_AFTER_STEP)

    async def kill_after_checkpoint(self):
        return await self._kill(Trap.DIE_AFTER_CHECKPOINT)

    async def freeze(self):
        pid = (await self._trap(Trap.FREEZE_BEFORE_STEP)).process.pid
        await asyncio.sleep(TIMEOUT.total_seconds() + 2)
        hit = self.journal.busy(pid)
        os.kill(pid, signal.SIGCONT)
        return hit

    async def postgres_restart(self):
        return await self._without_postgres(0)

    async def postgres_stop(self):
        return await self._without_postgres(self.outage)

    async def postgres_drop(self):
        since = time.time()
        while not self.journal.troubled("postgres", since) or time.time() < since + 2:
            await Sql(self.stack.database_url)(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            await asyncio.sleep(0.3)
        return self.journal.troubled("postgres", since)

    async def s3_slow(self):
        return await self._with_s3(lambda request: asyncio.sleep(S3_DELAY))

    async def s3_failing(self):
        rng = Random(self.rng.random())

        async def fail(request):
            if rng.random() < 0.5:  # The request takes effect, and only its answer is lost.
                await self.proxy.forward(request)
            return s3_error(*rng.choice([(500, "InternalError"), (503, "SlowDown")]))

        return await self._with_s3(fail)

    async def s3_absent(self):
        await self.proxy.stop()
        hit = await self._with_s3(None)
        await self.proxy.start()
        return hit

    async def temporal_restart(self):
        hit = set().union(*(self.journal.busy(worker.process.pid) for worker in self.workers))
        while not hit:
            await asyncio.sleep(0.02)
            hit = set().union(*(self.journal.busy(worker.process.pid) for worker in self.workers))
        self.stack.temporal.find().kill()
        await asyncio.to_thread(self.stack.temporal.stop)
        await asyncio.to_thread(self.stack.start_temporal)
        return hit

    async def _trap(self, trap):
        worker = self.rng.choice(self.workers)
        worker.trap.value = trap
        await until(lambda: worker.trap.value == Trap.NONE)
        return worker

    async def _kill(self, trap):
        worker = await self._trap(trap)
        await until(lambda: not worker.process.is_alive())
        hit = self.journal.busy(worker.process.pid)
        worker.start()
        return hit

    async def _without_postgres(self, seconds):
        since = time.time()
        await asyncio.to_thread(self.stack.postgres.stop)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self.stack.start_postgres)
        await until(lambda: self.journal.troubled("postgres", since))
        return self.journal.troubled("postgres", since)

    async def _with_s3(self, fault):
        since, self.proxy.fault = time.time(), fault
        await asyncio.sleep(self.outage / 6)
        await until(lambda: self.journal.troubled("s3", since))
        self.proxy.fault = None
        return self.journal.troubled("s3", since)


NAMES = [name for name in vars(Faults) if not name.startswith("_")]
