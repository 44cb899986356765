"""The faults. Each does its damage, repairs it, and returns the ids of the runs that it hit."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle

from stepstore.local import LocalStack
from tests.chaos.agent import QUEUE, TIMEOUT
from tests.chaos.fan_out import BRANCHES, PATIENCE, FanOut
from tests.chaos.fleet import WorkerProcess
from tests.chaos.journal import Journal
from tests.chaos.worker import S3_DELAY, Trap
from tests.support.commands import stepstore_command
from tests.support.proxy import S3Proxy, s3_error
from tests.support.restoring import back_up_temporal, restore_temporal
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
    client: Client
    retention: asyncio.Lock
    """Held while gc and prune must not run."""
    fan_outs: list[WorkflowHandle] = field(default_factory=list)
    admission: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while no new agent may start."""
    lost_times: list[tuple[float, float]] = field(default_factory=list)
    """From each backup of Temporal to its restore."""
    deploy_times: list[float] = field(default_factory=list)

    async def kill(self):
        return await self._kill(Trap.DIE_IN_NODE)

    async def kill_after_step(self):
        return await self._kill(Trap.DIE_AFTER_STEP)

    async def kill_after_checkpoint(self):
        return await self._kill(Trap.DIE_AFTER_CHECKPOINT)

    async def freeze(self):
        trap = self.rng.choice([Trap.FREEZE_BEFORE_STEP, Trap.FREEZE_BEFORE_COMMIT])
        pid = (await self._trap(trap)).process.pid
        await asyncio.sleep(TIMEOUT.total_seconds() + 2)
        hit = self.journal.busy(pid)
        os.kill(pid, signal.SIGCONT)
        return hit

    async def deploy(self):
        """One worker dies after a run's commit and the others stop cleanly. Then new ones start."""
        killed = await self._trap(Trap.DIE_AFTER_COMMIT)
        hit = await self._busy()
        stopped = [worker.process for worker in self.workers if worker is not killed]
        for process in stopped:
            process.terminate()
        await until(lambda: not any(worker.process.is_alive() for worker in self.workers))
        assert not any(process.exitcode for process in stopped), "A worker did not stop cleanly."
        self.deploy_times.append(time.time())
        for worker in self.workers:
            worker.release += 1
            worker.start()
        return hit

    async def postgres_restart(self):
        return await self._without_postgres(0)

    async def postgres_stop(self):
        return await self._without_postgres(self.outage)

    async def postgres_stop_in_fan_out(self):
        folder = self.stack.home / f"fan-out-{len(self.fan_outs)}"
        folder.mkdir()
        handle = await self.client.start_workflow(
            FanOut.run, str(folder), id=folder.name, task_queue=QUEUE, task_timeout=PATIENCE / 6
        )
        self.fan_outs.append(handle)
        # A saturated Temporal can keep some of a large fan-out back for minutes.
        async with self.admission:
            await until(lambda: len(list(folder.iterdir())) == BRANCHES)
        hit = await self._without_postgres(5, (folder / "go").touch)
        with suppress(WorkflowFailureError):  # The oracle reports it.
            await handle.result()
        return hit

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
        hit = await self._busy()
        self.stack.temporal.find().kill()
        await asyncio.to_thread(self.stack.temporal.stop)
        await asyncio.to_thread(self.stack.start_temporal)
        return hit

    async def temporal_restore(self):
        """Take Temporal back to a backup that agents have run on from, as the backup guide says."""
        async with self.retention:
            hit = await self._busy()
            backed_up = time.time()
            await asyncio.to_thread(back_up_temporal, self.stack)
            goal = self.journal.ended() + 15 * len(hit)
            await until(lambda: self.journal.ended() >= goal)
            for worker in self.workers:
                worker.kill()
            self.lost_times.append((backed_up, time.time()))
            await restore_temporal(self.stack)
            reconciled = await stepstore_command(None, "reconcile")
            assert reconciled.code == 0, reconciled
            for worker in self.workers:
                worker.start()
        return hit

    async def _busy(self):
        while not (hit := set().union(*(self.journal.busy(w.process.pid) for w in self.workers))):
            await asyncio.sleep(0.02)
        return hit

    async def _trap(self, trap):
        worker = self.rng.choice(self.workers)
        worker.trap.value = trap
        await until(lambda: worker.trap.value == Trap.NONE or not worker.process.is_alive())
        assert worker.trap.value == Trap.NONE, "A worker has crashed: see workers.log."
        return worker

    async def _kill(self, trap):
        worker = await self._trap(trap)
        await until(lambda: not worker.process.is_alive())
        hit = self.journal.busy(worker.process.pid)
        worker.start()
        return hit

    async def _without_postgres(self, seconds, meanwhile=lambda: None):
        since = time.time()
        await asyncio.to_thread(self.stack.postgres.stop)
        meanwhile()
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
