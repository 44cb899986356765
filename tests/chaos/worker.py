"""A worker process, with probes that note what it meets and traps that stop it at exact points."""

import asyncio
import enum
import logging
import os
import signal
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from stepstore import Stepstore
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import pool
from stepstore.errors import UnavailableError
from stepstore.graph_runs import repository as graph_runs
from stepstore.graphs.runner.run_writer import RunWriter
from stepstore.history_sink.attempt import RunningAttempt
from stepstore.history_sink.reconciler import Reconciler
from stepstore.storage_driver.driver import Driver
from stepstore.storage_driver.s3 import S3Bodies
from tests.chaos.agent import QUEUE, ChaosAgent, graphs_plugin, langgraph_plugin
from tests.chaos.chat import chat_plugins
from tests.chaos.fan_out import FanOut
from tests.chaos.journal import note

S3_DELAY = 2.5


class Trap(enum.IntEnum):
    NONE = 0
    DIE_IN_NODE = 1
    DIE_AFTER_STEP = 2
    DIE_AFTER_CHECKPOINT = 3
    FREEZE_BEFORE_STEP = 4
    DIE_AFTER_COMMIT = 5
    FREEZE_BEFORE_COMMIT = 6


def open_store():
    return Stepstore.from_env(s3_threshold=4096, pool_size=5)


def main(environment, journal, trap, without, release):
    os.environ.update(environment)
    log = os.open(journal.with_name("workers.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    logging.basicConfig(format="%(asctime)s %(process)d %(name)s %(message)s")
    turn_off(without)
    _set_traps(journal, trap)
    asyncio.run(_serve(_set_probes(journal), release))


async def _opened_store():
    """A store refuses to open in an outage. A supervisor would then start its worker again."""
    while True:
        with suppress(UnavailableError):
            await (store := open_store()).open()
            return store
        await asyncio.sleep(0.5)


async def _serve(probe, release):
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)
    async with await _opened_store() as store:
        client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[store.plugin()])
        async with Worker(
            client,
            task_queue=QUEUE,
            workflows=[ChaosAgent, FanOut],
            max_concurrent_activities=200,
            plugins=[langgraph_plugin(), graphs_plugin(store), *chat_plugins(store, release)],
            interceptors=[probe],
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
        ):
            await told_to_stop.wait()


def _wrap(owner, name):
    """Replaces a method with a function that is given the original first."""
    original = getattr(owner, name)

    def install(wrapper):
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return install


def turn_off(without):
    if "reconciler" in without:

        @_wrap(Reconciler, "reconcile_each")
        async def reconcile_nothing(*_):
            return set()

    if "fence" in without:

        @_wrap(ThreadWriter, "write")
        async def write_unfenced(write, self, namespace, changes, run, _fence=None, **options):
            await write(self, namespace, changes, run, **options)

        @_wrap(ThreadWriter, "rewind")
        async def undo_nothing(*_):
            pass

    if "stop" in without:
        graph_runs._CLAIM = graph_runs._CLAIM.replace(graph_runs._MAY_WRITE, "true")
        graph_runs._MAY_WRITE = "ended_at IS NULL"

    if "clearing" in without:
        graph_runs._ENDED = graph_runs._ENDED.replace("request = NULL, ", "")

    if "order" in without:

        @_wrap(graph_runs, "first_in_queue")
        async def newest_first(first_in_queue, database, namespace, thread):
            first = await first_in_queue(database, namespace, thread)
            if first is None or first.has_turn:
                return first
            return [first, *await graph_runs.open_runs(database, namespace, first.session)][-1]


def _set_traps(journal, trap):
    def spring(kind, signal_number):
        if trap.value == kind:
            note(journal, "begin", activity.info().workflow_run_id)
            trap.value = Trap.NONE
            os.kill(os.getpid(), signal_number)
            note(journal, "end", activity.info().workflow_run_id)

    @_wrap(RunningAttempt, "completed")
    async def completed(original, self, *args):
        spring(Trap.DIE_IN_NODE, signal.SIGKILL)
        spring(Trap.FREEZE_BEFORE_STEP, signal.SIGSTOP)
        if written := await original(self, *args):
            spring(Trap.DIE_AFTER_STEP, signal.SIGKILL)
        return written

    @_wrap(ThreadWriter, "write")
    async def write(original, self, namespace, changes, *args, **options):
        await original(self, namespace, changes, *args, **options)
        is_of_workflow = activity.info().is_local
        if is_of_workflow and any(hasattr(change, "parent_id") for change in changes):
            spring(Trap.DIE_AFTER_CHECKPOINT, signal.SIGKILL)

    @_wrap(RunWriter, "commit")
    async def commit(original, *args, **options):
        spring(Trap.FREEZE_BEFORE_COMMIT, signal.SIGSTOP)
        await original(*args, **options)
        spring(Trap.DIE_AFTER_COMMIT, signal.SIGKILL)


def _set_probes(journal):
    storing_for = ContextVar("storing_for", default=None)

    def trouble(server):
        run = activity.info().workflow_run_id if activity.in_activity() else storing_for.get()
        if run:
            note(journal, server, run)

    @_wrap(Driver, "store")
    async def store(original, self, context, payloads):
        storing_for.set(context.target and context.target.run_id)
        return await original(self, context, payloads)

    @_wrap(pool, "translate")
    def translate(original, error, *args):
        fault = original(error, *args)
        # A timeout can come from a busy machine, so it is no evidence.
        if type(fault) is UnavailableError and not isinstance(error, TimeoutError):
            trouble("postgres")
        return fault

    async def call_s3(original, *args):
        begun = time.monotonic()
        try:
            return await original(*args)
        except UnavailableError:
            trouble("s3")
            raise
        finally:
            if time.monotonic() - begun > S3_DELAY:
                trouble("s3")

    _wrap(S3Bodies, "put")(call_s3)
    _wrap(S3Bodies, "get")(call_s3)

    class Inbound(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            run = activity.info().workflow_run_id
            note(journal, "begin", run)
            try:
                return await super().execute_activity(input)
            finally:
                note(journal, "end", run)

    class Probe(Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    return Probe()
