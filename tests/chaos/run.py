"""One chaos run: keeps agents going, injects faults until enough runs are hit, then checks."""

import asyncio
import itertools
import os
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, aclosing, suppress
from random import Random

from temporalio.client import Client, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from stepstore.errors import RefusedError, UnavailableError
from stepstore.local import LocalStack
from stepstore.local.stack import BUCKET
from tests.chaos.agent import (
    COMPILED,
    KEPT,
    PRUNED,
    QUEUE,
    TIMEOUT,
    ChaosAgent,
    Task,
    graphs_plugin,
    langgraph_plugin,
)
from tests.chaos.chat import CHATS, chat_plugins
from tests.chaos.conversation import MODES, Conversation, query, through_outages
from tests.chaos.conversation_oracle import ConversationOracle
from tests.chaos.fan_out import FanOut
from tests.chaos.faults import Faults, until
from tests.chaos.fleet import WorkerProcess
from tests.chaos.journal import Journal
from tests.chaos.oracle import Oracle, events_of
from tests.chaos.worker import open_store, turn_off
from tests.support.proxy import S3Proxy
from tests.support.servers import Sql

_GRACE = "10s"
_SECONDS_TO_END = 150
"""For the graph runs that are open after the last fault."""
_OPEN_RUNS = "SELECT FROM stepstore.graph_runs WHERE ended_at IS NULL AND session_id LIKE $1"
# For each agent in turn: its graph, its turns, and whether it is remote.
_AGENTS = (
    (KEPT, 1, False),
    (COMPILED, 1, True),
    (PRUNED, 1, False),
    (COMPILED, 2, False),
    (KEPT, 2, False),
    (COMPILED, 1, True),
    (KEPT, 1, False),
)


class ChaosRun:
    def __init__(self, options, home, say):
        self.options = options
        self.home = home
        self.say = say
        self.tasks = []
        self.conversations = []
        self.streamed = {}
        """For each remote thread that no restore touched, the chunks that its live reader got."""
        self._restoring = False
        self.hits = defaultdict(set)
        self.injected = Counter()
        self.retention = Counter()
        self._enough = asyncio.Event()
        self._retaining = asyncio.Lock()

    @property
    def runs_hit(self):
        return set().union(*self.hits.values())

    async def __call__(self):
        begun = time.monotonic()
        async with AsyncExitStack() as resources, asyncio.timeout(self.options.limit):
            await self._start(resources)
            async with asyncio.TaskGroup() as group:
                # A quarter of the agents hold conversations, half of them under each setting.
                talkers = [*CHATS] * max(round(self.options.agents / 8), 1)
                work = [self._agents() for _ in range(self.options.agents - len(talkers))]
                agents = list(map(group.create_task, [*work, *map(self._converse, talkers)]))
                group.create_task(self._retain())
                await self._inject()
                self._enough.set()
                self.say(f"Waiting for {sum(not agent.done() for agent in agents)} agents")
            self.say("Checking")
            report = await self._check()
        return report | {"seconds": round(time.monotonic() - begun)}

    async def _start(self, resources):
        options = self.options
        stack = resources.enter_context(LocalStack(self.home, usual_ports=False))
        for start in (stack.start_postgres, stack.start_temporal, stack.start_s3):
            start()
        self.sql = Sql(stack.database_url)
        proxy = S3Proxy(stack.aws_environment["AWS_ENDPOINT_URL_S3"])
        await resources.enter_async_context(proxy)
        environment = stack.aws_environment | {
            "AWS_ENDPOINT_URL_S3": proxy.endpoint,
            "STEPSTORE_DATABASE_URL": stack.database_url,
            "STEPSTORE_S3_URL": f"s3://{BUCKET}/chaos",
            "TEMPORAL_ADDRESS": stack.temporal_address,
            "TEMPORAL_NAMESPACE": "default",
        }
        os.environ.update(environment)
        turn_off({"order", "clearing"}.intersection(options.without))  # Callers do these too.
        await open_store().migrate()
        self.store = await resources.enter_async_context(open_store())
        self.client = await Client.connect(stack.temporal_address, plugins=[self.store.plugin()])
        self.journal = Journal(self.home / "journal.jsonl")
        self.workers = [
            WorkerProcess(environment, self.journal.path, options.without)
            for _ in range(options.workers)
        ]
        for worker in self.workers:
            resources.callback(worker.kill)
            await asyncio.to_thread(worker.start)
        rng = Random(f"{options.seed}/victims")
        self.faults = Faults(
            stack,
            proxy,
            self.workers,
            self.journal,
            rng,
            options.outage,
            self.client,
            self._retaining,
        )

    async def _agents(self):
        """Runs one agent after another."""
        while not self._enough.is_set():
            async with self.faults.admission:
                number = len(self.tasks)
            rng = Random(f"{self.options.seed}/{number}")
            graph, turns, remote = _AGENTS[number % len(_AGENTS)]
            question = rng.randbytes(rng.choice([100, 2500])).hex()
            self.tasks.append(Task(graph, f"thread-{number}", question, turns, remote))
            await (self._remote_agent if remote else self._agent)(self.tasks[-1])

    async def _converse(self, activity_per):
        """Holds one conversation after another."""
        app = self.store.remote(CHATS[activity_per], self.client, task_queue=QUEUE)
        while not self._enough.is_set():
            async with self.faults.admission:
                thread = f"chat-{len(self.conversations)}"
            conversation = Conversation(
                thread, activity_per, Random(f"{self.options.seed}/{thread}")
            )
            self.conversations.append(conversation)
            await conversation.hold(app, self.sql)
            while not self._enough.is_set() and await query(self.sql, _OPEN_RUNS, thread):
                await asyncio.sleep(1)

    async def _remote_agent(self, task):
        """Its reader connects anew for every chunk."""
        app, seen, cursor = self.store.remote(COMPILED, self.client, task_queue=QUEUE), [], None
        restores = self.injected["temporal_restore"]

        async def take(chunks):
            nonlocal cursor
            async with aclosing(chunks):
                if chunk := await anext(chunks, None):
                    seen.append(chunk)
                    cursor = chunks.cursor
                return chunk

        async def start():
            question, config = task.call
            await take(app.astream(question, config | {"run_id": "only"}, stream_mode=MODES))

        def is_restored():
            return self._restoring or self.injected["temporal_restore"] > restores

        async def read():
            await through_outages(start)
            while await through_outages(lambda: take(app.join(task.call[1], after=cursor))):
                pass

        reader = asyncio.create_task(read())
        while not (reader.done() or is_restored()):
            await asyncio.wait([reader], timeout=0.2)
        # A reader cannot unsee what a restore takes back.
        if is_restored():
            reader.cancel()
            await until(lambda: not self._restoring)
        else:
            await reader
            self.streamed[task.thread] = seen
        await self._outcome(task)

    async def _agent(self, task):
        with suppress(WorkflowAlreadyStartedError):  # Only the answer to a start was lost.
            await through_outages(
                lambda: self.client.start_workflow(
                    ChaosAgent.run,
                    task,
                    id=_workflow_id(task),
                    task_queue=QUEUE,
                    task_timeout=TIMEOUT,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                )
            )
        await self._outcome(task)

    async def _outcome(self, task):
        """Wait for an agent's end. False if it began after a backup that Temporal went back to."""
        handle = self.client.get_workflow_handle(_workflow_id(task))

        async def wait():
            if not await _exists(handle):
                return False
            with suppress(WorkflowFailureError):  # The oracle reports it.
                await handle.result()
            return True

        return await through_outages(wait)

    async def _retain(self):
        while not self._enough.is_set():
            try:
                async with self._retaining:
                    await self._sweep(_GRACE)
            except (UnavailableError, RefusedError):
                self.retention["sweeps stopped by a fault"] += 1
            await asyncio.sleep(3)

    async def _sweep(self, grace):
        pruned = await self.store.prune(older_than="1s", graph=PRUNED, apply=True)
        self.retention["sessions pruned"] += pruned.sessions
        plan = await self.store.gc(self.client, grace=grace, apply=True)
        self.retention["sweeps"] += 1
        self.retention["blobs deleted"] += plan.deleted.count
        self.retention["orphan objects deleted"] += plan.orphans.count

    async def _inject(self):
        rng = Random(f"{self.options.seed}/order")
        names = self.options.faults
        names = names + ["deploy"] * (self.options.deploys - 1) * ("deploy" in names)
        for lap in itertools.count():
            for name in rng.sample(names, len(names)):
                if lap and len(self.runs_hit) >= self.options.hits:
                    return
                if lap and name.startswith("postgres_stop") and len(names) > 1:
                    continue
                # Paced by progress and not by the clock, so that it fits any machine.
                goal = self.journal.ended() + self.options.agents * self.options.pace
                await until(lambda goal=goal: self.journal.ended() >= goal)
                self.say(f"Injecting {name}")
                self._restoring = name == "temporal_restore"
                hit = await getattr(self.faults, name)()
                self._restoring = False
                self.hits[name] |= hit
                self.injected[name] += 1
                self.say(f"{name} hit {len(hit)} runs; {len(self.runs_hit)} in all")

    async def _has_open_chats(self):
        running = self.client.list_workflows("ExecutionStatus = 'Running'")
        return any([each.id.startswith("stepstore-thread/chat") async for each in running])

    async def _check(self):
        with suppress(TimeoutError):  # The oracle reports it.
            async with asyncio.timeout(_SECONDS_TO_END):
                while await self.sql(_OPEN_RUNS, "%") or await self._has_open_chats():
                    await asyncio.sleep(0.5)
        # A restore may have opened runs again that had ended.
        tasks = [task for task in self.tasks if await self._outcome(task)]
        survived = all(worker.process.is_alive() for worker in self.workers)
        for worker in self.workers:
            worker.kill()
        # Before the reconciler, which would end what the workers have left open.
        left_open = await self.sql(_OPEN_RUNS, "%")
        failures = {}
        if "reconciler" not in self.options.without:
            failures = (await self.store.reconcile(self.client)).failures
        # With no grace, gc takes all that it ever would.
        for _ in range(2):
            await through_outages(lambda: self._sweep("0s"))

        async with open_store() as cold:
            client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[cold.plugin()])
            oracle = Oracle(cold, client.data_converter, self.sql, self.faults.lost_times)
            oracle.expect(survived, "worker crashed", "see workers.log")
            oracle.expect(not failures, "reconcile failed", failures)
            oracle.expect(not left_open, "thread left busy", len(left_open))
            await oracle.check_graph_runs()
            lost = len(self.tasks) - len(tasks)
            oracle.expect(not lost or self.injected["temporal_restore"], "lost agent", lost)
            histories, queue = [], iter(tasks)
            for handle in self.faults.fan_outs:
                histories.append(await client.get_workflow_handle(handle.id).fetch_history())
                await oracle.check_fan_out(histories[-1])

            async def check_agents():
                for task in queue:
                    runs = await _histories(client, _workflow_id(task))
                    histories.extend(runs)
                    app = cold.remote(COMPILED, client, task_queue=QUEUE)
                    await oracle.check(task, runs, app)
                    if task.thread in self.streamed:
                        stored = [chunk async for chunk in app.join(task.call[1])]
                        await oracle.check_stream(runs[0], self.streamed[task.thread], stored)

            await asyncio.gather(*(check_agents() for _ in range(4)))
            histories += await self._check_conversations(cold, client, oracle)
            self.say(f"Replaying {len(histories)} histories")
            await _replay(cold, histories, oracle)
            verified = await cold.verify(client, deep=True)
            oracle.expect(not verified.problems, "verify failed", verified.problems)
        known = {history.run_id for history in histories}
        oracle.expect(self.runs_hit <= known, "unknown run", self.runs_hit - known)
        return {
            "seed": self.options.seed,
            "runs": len(histories),
            "runs hit": len(self.runs_hit),
            "agents lost with a restore": lost,
            "faults": {
                name: {"times": times, "runs hit": len(self.hits[name])}
                for name, times in sorted(self.injected.items())
            },
            "retention": self.retention,
            "checked": dict(sorted(oracle.checked.items())),
            "problems": oracle.problems,
        }

    async def _check_conversations(self, store, client, oracle):
        """Returns their histories."""
        histories = defaultdict(list)
        async for each in client.list_workflows("WorkflowId STARTS_WITH 'stepstore-thread/chat'"):
            handle = client.get_workflow_handle(each.id, run_id=each.run_id)
            histories[each.id.partition("/")[2]].append(history := await handle.fetch_history())
            await oracle.check_secrets(history)
        for conversation in self.conversations:
            app = store.remote(conversation.graph, client, task_queue=QUEUE)
            judge = ConversationOracle(oracle, conversation, app, self.faults.deploy_times)
            await judge.check(histories[conversation.thread])
        return [history for of_thread in histories.values() for history in of_thread]


def _workflow_id(task):
    return f"stepstore-thread/{task.thread}" if task.remote else f"agent-{task.thread}"


async def _exists(handle):
    try:
        await handle.describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return False
        raise
    return True


async def _histories(client, workflow_id):
    """The runs of one agent, oldest first."""
    histories = [await client.get_workflow_handle(workflow_id).fetch_history()]
    while earlier := events_of(histories[0], "workflow_execution_started")[
        1
    ].continued_execution_run_id:
        handle = client.get_workflow_handle(workflow_id, run_id=earlier)
        histories.insert(0, await handle.fetch_history())
    return histories


async def _replay(store, histories, oracle):
    async def each():
        for history in histories:
            yield history

    replayer = Replayer(
        workflows=[ChaosAgent, FanOut],
        plugins=[langgraph_plugin(), store.plugin(), graphs_plugin(store), *chat_plugins(store, 0)],
        debug_mode=True,  # Without the deadlock detector, which a busy machine sets off.
    )
    async with replayer.workflow_replay_iterator(each()) as results:
        async for result in results:
            oracle.checked["replays"] += 1
            where = f"{result.history.run_id}: {result.replay_failure}"
            oracle.expect(not result.replay_failure, "replay failed", where)
