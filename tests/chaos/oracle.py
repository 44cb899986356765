"""Compares the store with Temporal's own history.

It reads raw events, the SQL views and the public API, and uses none of the reconciler's code.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from tests.chaos import fan_out
from tests.chaos.agent import COMPILED, NODES, PRUNED, digest
from tests.chaos.chat import SECRET
from tests.support.payloads import payloads_in

_ENDS = """
SELECT CAST(workflow_run AS text), ended_at FROM stepstore._graph_run r
JOIN stepstore._scope s ON s.id = r.session WHERE s.name = $1
"""


def events_of(history, kind):
    field = f"{kind}_event_attributes"
    return {e.event_id: getattr(e, field) for e in history.events if e.HasField(field)}


def messages_of(saved):
    return saved.checkpoint["channel_values"].get("messages", [])


def line_to_head(checkpoints):
    """The newest checkpoint and its ancestors, oldest first."""
    by_id = {saved.checkpoint["id"]: saved for saved in checkpoints}
    line, id = [], max(by_id, default=None)
    while saved := by_id.get(id):
        line.insert(0, saved)
        id = saved.parent_config and saved.parent_config["configurable"]["checkpoint_id"]
    return line


class Oracle:
    def __init__(self, store, converter, sql, lost_times):
        self.store = store
        self._converter = converter
        self.sql = sql
        self._lost_times = lost_times
        self.problems = defaultdict(list)
        self.checked = Counter()

    def expect(self, holds, kind, where):
        if not holds:
            self.problems[kind].append(where)
        return holds

    def is_rewound(self, start, end):
        """Whether something was under way in a time that a restore took from Temporal."""
        return any(start < restored and backup < end for backup, restored in self._lost_times)

    def is_lost_time(self, moment):
        return self.is_rewound(moment, moment)

    def has_lost_first_plan(self, history):
        """There is then no plan to go back to, so its run goes on from where Postgres has it."""
        first = min(events_of(history, "activity_task_scheduled"), default=len(history.events))
        times = (history.events[at].event_time.ToNanoseconds() / 1e9 for at in (0, first - 1))
        return self.is_rewound(*times)

    async def check(self, task, histories, app):
        """`histories` are those of one agent's runs, oldest first."""
        thread = task.thread
        if not all([await self.claims_resolve(history) for history in histories]):
            return
        ends = events_of(histories[-1], "workflow_execution_completed")
        if not self.expect(ends and len(histories) == task.turns, "unfinished run", thread):
            return
        if task.remote:
            result = (await app.join(task.call[1]))["messages"]
        else:
            result = await self._value(next(iter(ends.values())).result)
        times = (e.event_time for e in (histories[0].events[0], histories[-1].events[-1]))
        is_rewound = self.is_rewound(*(time.ToNanoseconds() / 1e9 for time in times))
        # Under `store.graphs` a restore deletes no checkpoint, and a run keeps the end it had.
        may_fork = task.graph == COMPILED and is_rewound
        ended_at = dict(map(dict.values, await self.sql(_ENDS, thread))) if may_fork else {}
        accepted, states = {}, []
        for history in histories:
            before = states[-1] if states else []
            accepted |= (steps := await self.accepted(history))
            said = {step["node"]: step["delta"]["messages"] for step in steps.values()}
            stored = {message["from"]: [message] for message in result[len(before) :][1:4]}
            if (end := ended_at.get(history.run_id)) and self.is_lost_time(end.timestamp()):
                self.checked["runs that had ended before a restore"] += 1
                self.checked["steps lost with a restore"] += len(stored) - len(said)
                said = stored
            elif may_fork and self.has_lost_first_plan(history):
                self.checked["steps lost with a restore"] += len(stored) - len(said)
                said = stored | said
            else:
                scheduled = events_of(history, "activity_task_scheduled")
                is_once = len(steps) == len(NODES) and (may_fork or len(scheduled) == len(NODES))
                self.expect(is_once, "node lost or doubled", f"{thread}, rewound: {is_rewound}")
            states += self._states(task, before, defaultdict(list, said), result)
        self.expect(result == states[-1], "wrong result", f"{thread}, rewound: {is_rewound}")

        rows = await self.sql("SELECT * FROM stepstore.steps WHERE session_id = $1", thread)
        saved = self.store.checkpointer().alist({"configurable": {"thread_id": thread}})
        checkpoints = [checkpoint async for checkpoint in saved][::-1]
        if task.graph == PRUNED and not rows and not checkpoints:
            self.checked["pruned sessions"] += 1
            return
        lost = await self._check_runs(thread, histories, may_fork)
        if may_fork:
            # The steps of a lost run stay, and a run that has ended stops its reopened activities.
            stopped = {
                (history.run_id, asked.activity_id)
                for history in histories
                for asked in events_of(history, "activity_task_scheduled").values()
            } - accepted.keys()
            rows = [
                row
                for row in rows
                if row["run_id"] not in lost
                and not (
                    row["status"] == "cancelled" and (row["run_id"], row["activity_id"]) in stopped
                )
            ]
        await self._check_rows(thread, accepted, rows, result)
        self._check_checkpoints(
            thread, line_to_head(checkpoints) if may_fork else checkpoints, states
        )

    async def check_secrets(self, history):
        found = any(SECRET.encode() in event.SerializeToString() for event in history.events)
        for claim in (p for e in history.events for p in payloads_in(e) if p.external_payloads):
            with suppress(Exception):  # `claims_resolve` reports it.
                found |= SECRET in repr(await self._converter.decode([claim]))
        self.expect(not found, "secret left", f"in the history {history.run_id}")

    async def check_graph_runs(self):
        for row in await self.sql("SELECT * FROM stepstore._graph_run"):
            self.checked["graph runs"] += 1
            self.expect(
                row["ended_at"] and not row["has_turn"], "thread left busy", row["workflow_id"]
            )
            is_cleared = row["request"] is None and row["state"] is None and SECRET not in repr(row)
            self.expect(is_cleared, "secret left", f"in a run of {row['workflow_id']}")

    async def check_stream(self, history, live, stored):
        """`live` is what a reader got during the faults, and `stored` what a later one gets."""
        self.checked["streams"] += 1
        where, kept, updates = history.workflow_id, defaultdict(list), []
        self.expect(live == stored, "reader missed or repeated a chunk", where)
        for mode, data in stored:
            if mode == "retries":
                kept.pop(data["node"], None)
            elif mode == "custom":
                kept[data["from"]].append(data["nonce"])
            else:
                updates += data.items()
        deltas = {step["node"]: step["delta"] for step in (await self.accepted(history)).values()}
        nonces = {node: [delta["messages"][0]["nonce"]] for node, delta in deltas.items()}
        self.expect(kept == nonces, "wrong streamed attempt", where)
        is_right = dict(updates[:-1]) == deltas and [n for n, _ in updates[3:]] == ["stamp"]
        self.expect(is_right, "wrong streamed update", where)

    async def check_fan_out(self, history):
        name, ends = history.workflow_id, events_of(history, "workflow_execution_completed")
        if not (self.expect(ends, "unfinished run", name) and await self.claims_resolve(history)):
            return
        attempts = await self._value(next(iter(ends.values())).result)
        self.expect(attempts == [1] * fan_out.BRANCHES, "node ran again", name)
        steps = await self.store.history.steps(name)
        self.expect(len(steps) == fan_out.BRANCHES, "lost row", name)
        for number, step in enumerate(steps):
            self.checked["rows"] += 1
            expected = {"attempts": [1], "text": fan_out.result_of(number)}
            found = step.status, await self.store.history.delta(step)
            self.expect(found == ("completed", expected), "wrong row", f"{name} {number}")

    async def _value(self, payloads):
        (value,) = await self._converter.decode(payloads.payloads)
        return value

    async def claims_resolve(self, history):
        resolved = True
        for event in history.events:
            for claim in (payload for payload in payloads_in(event) if payload.external_payloads):
                self.checked["claims"] += 1
                try:
                    await self._converter.decode([claim])
                except Exception as error:
                    where = f"{history.run_id} event {event.event_id}: {error}"
                    resolved = self.expect(False, "unreadable claim", where)
        return resolved

    async def accepted(self, history):
        """What Temporal accepted for each activity, by run id and activity id."""
        scheduled = events_of(history, "activity_task_scheduled")
        started = events_of(history, "activity_task_started")
        steps = {}
        for done in events_of(history, "activity_task_completed").values():
            asked = scheduled[done.scheduled_event_id]
            given, result = await self._value(asked.input), await self._value(done.result)
            if isinstance(given, bytes):
                given, result = [await self.store.history.readable(x) for x in (given, result)]
                node, delta, state = given["node"], result["update"], given["input"]
            else:
                node = given["langgraph_config"]["metadata"]["langgraph_node"]
                delta, state = result["result"], given["args"][0]
            steps[history.run_id, asked.activity_id] = {
                "node": node,
                "attempt": started[done.started_event_id].attempt,
                "status": "completed",
                "delta": delta,
                "input": state,
            }
        for key, step in steps.items():
            saw = step["delta"]["messages"][0]["saw"]
            self.expect(saw == digest(step["input"]["messages"]), "wrong input", key)
        return steps

    def _states(self, task, before, said, result):
        """The messages that each checkpoint of one turn must hold."""
        asked = [*before, {"from": "user", "text": task.question}]
        planned = asked + said["plan"]
        gathered = planned + said["fetch"] + said["search"]
        for node, given in {"plan": asked, "fetch": planned, "search": planned}.items():
            saw = [message["saw"] for message in said[node]]
            self.expect(saw == [digest(given)], "wrong input", f"{task.thread} {node}")
        # A workflow-side node leaves no event, so its value is the one in the workflow's result.
        return [before, asked, planned, gathered, gathered + result[len(gathered) :][:1]]

    async def _check_rows(self, thread, accepted, rows, result):
        found = defaultdict(list)
        for row in rows:
            if row["kind"] == "activity":
                found[row["run_id"], row["activity_id"]].append(row)
        listed = await self.store.history.steps(thread) if rows else []
        exact = {(s.run_id, s.activity_id): s for s in listed if s.kind == "activity"}
        for key in accepted.keys() | found.keys():
            self.checked["rows"] += 1
            where = f"{thread} {key}"
            if not (
                self.expect(found[key], "lost row", where)
                and self.expect(key in accepted and len(found[key]) == 1, "doubled row", where)
            ):
                continue
            self.checked["retried rows"] += accepted[key]["attempt"] > 1
            row = found[key][0] | {"input": await self.store.history.input(exact[key])}
            wrong = [name for name, value in accepted[key].items() if row[name] != value]
            if await self.store.history.delta(exact[key]) != accepted[key]["delta"]:
                wrong.append("exact delta")
            self.expect(not wrong, "wrong row", f"{where}: {wrong}")
        others = sorted((r for r in rows if r["kind"] != "activity"), key=lambda r: r["step"])
        stamps = [{"messages": [message]} for message in result if message["from"] == "stamp"]
        self.expect([row["delta"] for row in others] == stamps, "wrong workflow row", thread)

    async def _check_runs(self, thread, histories, may_fork):
        """Returns the ids of those that a restore has lost."""
        rows = await self.sql("SELECT * FROM stepstore.runs WHERE session_id = $1", thread)
        expected = {history.run_id: ("continued_as_new", True) for history in histories}
        expected[histories[-1].run_id] = "completed", True
        starts = [history.events[0].event_time.ToNanoseconds() / 1e9 for history in histories]
        for row in rows:
            started = row["started_at"].timestamp()
            # Temporal stamps a start before it commits it. So a backup may lack a run that bears an
            # earlier time, and then the run that took its place began after the backup.
            replaced = min((start for start in starts if start > started), default=started)
            is_lost = any(backup < replaced and started < end for backup, end in self._lost_times)
            if row["run_id"] not in expected and is_lost:
                self.checked["runs lost with a restore"] += 1
                # `store.graphs` deletes nothing, so a lost run that had closed keeps its status.
                has_closed = may_fork and row["status"] in ("completed", "continued_as_new")
                expected[row["run_id"]] = (
                    (row["status"], True) if has_closed else ("unknown", False)
                )
        found = {row["run_id"]: (row["status"], row["history_complete"]) for row in rows}
        self.expect(found == expected, "wrong run", f"{thread}: {found}")
        return expected.keys() - {history.run_id for history in histories}

    def _check_checkpoints(self, thread, checkpoints, states):
        self.checked["checkpoints"] += len(checkpoints)
        found = list(map(messages_of, checkpoints))
        in_line = all(
            child.parent_config
            and child.parent_config["configurable"]["checkpoint_id"] == parent.checkpoint["id"]
            for parent, child in pairwise(checkpoints)
        )
        where = f"{thread}: lengths {[len(messages) for messages in found]}, in line: {in_line}"
        if not self.expect(found == states and in_line, "wrong checkpoint", where):
            return
        for saved, (before, after) in zip(checkpoints, pairwise(states), strict=False):
            writes = [value for _, name, value in saved.pending_writes if name == "messages"]
            written = sorted((m for value in writes for m in value), key=lambda m: m["from"])
            self.expect(written == after[len(before) :], "wrong pending write", thread)
