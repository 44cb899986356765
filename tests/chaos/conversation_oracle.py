"""Compares a conversation's thread with what its user asked for, and with Temporal's history."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby, pairwise

from langgraph.graph import START

from stepstore.errors import GraphChangedError, RunCancelledError
from tests.chaos.agent import digest
from tests.chaos.chat import SECRET, edges_of
from tests.chaos.conversation import WRITTEN
from tests.chaos.oracle import events_of, line_to_head, messages_of


class ConversationOracle:
    def __init__(self, oracle, conversation, app, deploy_times):
        self._oracle, self._store, self._sql = oracle, oracle.store, oracle.sql
        self._conversation, self._thread = conversation, conversation.thread
        self._app = app
        self._deploy_times = deploy_times

    def _expect(self, holds, kind, detail=""):
        where = f"{self._thread} by {self._conversation.activity_per}: {detail}"
        return self._oracle.expect(holds, kind, where)

    def _count(self, what, number=1):
        self._oracle.checked[what] += number

    async def check(self, histories):
        """`histories` are those of all the thread's workflows."""
        turns, runs = self._conversation.turns, await self._store.history.graph_runs(self._thread)
        ids = [run.graph_run_id for run in runs]
        if not (
            self._expect(ids == [turn.id for turn in turns], "lost or doubled run", ids)
            and self._expect(all(run.ended_at for run in runs), "thread left busy")
        ):
            return
        begun = [run for run in runs if run.started_at]
        in_order = all(a.ended_at <= b.started_at for a, b in pairwise(begun))
        self._expect(in_order, "runs out of order")
        self._count("runs that waited", sum(b.created_at < a.ended_at for a, b in pairwise(begun)))

        saved = [c async for c in self._store.checkpointer().alist(self._conversation.config)]
        self._expect(SECRET not in repr(saved), "secret left", "in a checkpoint")
        self._count("checkpoints", len(saved))
        root = [each for each in saved if not each.config["configurable"]["checkpoint_ns"]]
        line = line_to_head(root)
        is_rewound = any(map(self._is_rewound, runs))
        self._expect(len(line) == len(root) or is_rewound, "thread forked")
        head = messages_of(line[-1]) if line else []
        self._expect(
            all(messages_of(each) == head[: len(messages_of(each))] for each in line),
            "wrong checkpoint",
        )
        said = [turn for turn, _ in groupby(head, lambda message: message["turn"])]
        if not self._expect(said == sorted(set(said)), "turn doubled or out of order", said):
            return

        written = {
            row["name"]: set(row["written"]) for row in await self._sql(WRITTEN, self._thread)
        }
        rows = await self._sql("SELECT * FROM stepstore.steps WHERE session_id = $1", self._thread)
        for number, (turn, run) in enumerate(zip(turns, runs, strict=True)):
            self._count(f"turns by {self._conversation.activity_per}, {run.status}")
            self._count("turns sent again", turn.is_sent_twice)
            before = [message for message in head if message["turn"] < turn.id]
            own = [message for message in head if message["turn"] == turn.id]
            due = self._check_messages(turn, run, before, own)
            self._check_status(turn, run, turns[number + 1 :], due)
            self._check_stop(turn, run, written[turn.id])
            self._check_notes(run, runs, head, own)
            await self._check_stream(turn, run, before, own)
            own_rows = [row for row in rows if row["graph_run_id"] == turn.id]
            self._check_steps(run, own, own_rows, histories)
        await self._check_history(histories, rows)

    def _is_rewound(self, run):
        return self._oracle.is_rewound(run.created_at.timestamp(), run.ended_at.timestamp())

    def _releases_during(self, run):
        first, last = (
            sum(at < moment.timestamp() for at in self._deploy_times)
            for moment in (run.started_at or run.created_at, run.ended_at)
        )
        return range(first, last + 1)

    def _check_messages(self, turn, run, before, own):
        """Each node must be one that its predecessor's release leads to. Returns those now due."""
        if not own:
            self._expect(run.status != "completed", "turn lost", turn.id)
            return {node for r in self._releases_during(run) for node in edges_of(r)[START]}
        self._expect(run.status != "rolled_back", "rolled back turn kept", turn.id)
        self._expect(own[0] == turn.question, "turn lost", f"the question of {turn.id}")
        due = {node for release in self._releases_during(run) for node in edges_of(release)[START]}
        done, where = 1, f"{turn.id} {[(m['from'], m.get('release')) for m in own]}"
        while done < len(own):
            expected = [own[done]["from"]] if done == 1 and own[1]["from"] in due else sorted(due)
            superstep = own[done : done + len(expected)]
            is_right = due and [message["from"] for message in superstep] == expected
            if not self._expect(is_right, "node lost or doubled", where):
                return due
            inputs = digest(before + own[:done]), digest([turn.topic, *turn.tokens])
            self._expect(
                all((m["saw"], m["given"]) == inputs for m in superstep), "wrong input", where
            )
            due = {node for m in superstep for node in edges_of(m["release"])[m["from"]]}
            done += len(superstep)
        self._expect(run.status != "completed" or not due, "node lost or doubled", where)
        if len({message["release"] for message in own[1:]}) > 1:
            self._count(f"turns by {self._conversation.activity_per}, on two releases")
        return due

    def _check_status(self, turn, run, later, due):
        ways = {each.if_busy for each in later}
        # A node that has ended may lead to a removed one before any checkpoint holds its message.
        releases = list(map(edges_of, self._releases_during(run)))
        ahead = due | {node for edges in releases for each in due for node in edges.get(each, ())}
        removed = {node for edges in releases[1:] for node in ahead - edges.keys()}
        is_removed = any(f"the node {node!r}" in (run.error or "") for node in removed)
        is_explained = {
            "completed": not turn.was_running,
            "cancelled": turn.is_cancelled or "interrupt" in ways,
            "rolled_back": "rollback" in ways,
            "failed": is_removed and (run.error or "").startswith(GraphChangedError.__name__),
            "terminated": self._is_rewound(run),
        }
        self._expect(
            is_explained.get(run.status), "wrong status", f"{turn.id} {run.status} {run.error}"
        )

    def _check_stop(self, turn, run, written):
        if turn.stopped_at is not None:
            late = sorted(written - turn.written)
            self._expect(not late, "write after a cancel", f"{turn.id} {late}")
            went_on = run.status == "completed" and run.ended_at.timestamp() > turn.stopped_at
            self._expect(not went_on, "write after a cancel", f"{turn.id} completed")
            self._count("runs stopped midway", bool(run.started_at and run.status != "completed"))
        if run.status == "rolled_back":
            kept = [each for each in written if not each.startswith("chunk")]
            self._expect(not kept, "rolled back turn kept", f"{turn.id} {kept}")

    def _check_notes(self, run, runs, head, own):
        """The subagent keeps its own list of turns, which only attempts at a node write."""
        for notes in (message["notes"] for message in own if message["from"] == "think"):
            so_far = [each for each in runs if each.graph_run_id <= run.graph_run_id]
            may = {each.graph_run_id for each in so_far if each.status != "rolled_back"}
            must = {message["turn"] for message in head if message["from"] == "think"} & may
            is_right = notes == sorted(set(notes)) and must <= set(notes) <= may
            self._expect(is_right, "subagent's turn lost or doubled", f"{run.graph_run_id} {notes}")

    async def _check_stream(self, turn, run, before, own):
        stored, join = [], self._app.join(self._conversation.config, run_id=turn.id)
        with suppress(RunCancelledError, GraphChangedError):
            async for chunk in join:
                stored.append(chunk)
        self._count("streams")
        self._expect(SECRET not in repr(stored), "secret left", "in a chunk")
        is_start = turn.read == stored[: len(turn.read)]
        self._expect(is_start, "reader missed or repeated a chunk", turn.id)
        if run.status != "completed":
            return
        self._expect((await join)["messages"] == before + own, "wrong result", turn.id)
        if self._is_rewound(run):
            return  # Chunks are never taken back.
        kept, updates = defaultdict(list), []
        for mode, data in stored:
            if mode == "retries":
                kept[data["node"]].clear()
            elif mode == "custom":
                kept[data["from"]].append(data["nonce"])
            else:
                updates += [message for update in data.values() for message in update["messages"]]
        nonces = {message["from"]: [message["nonce"]] * 2 for message in own[1:]}
        self._expect(kept == nonces, "wrong streamed attempt", turn.id)
        self._expect(_nonces(updates) == _nonces(own[1:]), "wrong streamed update", turn.id)

    def _check_steps(self, run, own, rows, histories):
        """A run that was stopped may also have steps that no checkpoint took in."""
        # Temporal never judges the steps of a workflow that it has lost.
        statuses = ("completed", "reported") if run.status == "terminated" else ("completed",)
        completed = [r for r in rows if r["status"] in statuses and not r["checkpoint_ns"]]
        self._count("rows", len(completed))
        found = _nonces(message for row in completed for message in row["delta"]["messages"])
        expected, is_rewound = _nonces(own[1:]), self._is_rewound(run)
        where = f"{run.graph_run_id} {run.status}, rewound: {is_rewound}"
        # Steps follow history. A run does not if it had ended, is stopped, or has no plan there.
        has_ended = self._oracle.is_lost_time(run.ended_at.timestamp())
        own_histories = (h for h in histories if any(row["run_id"] == h.run_id for row in rows))
        has_no_plan = not rows or any(map(self._oracle.has_lost_first_plan, own_histories))
        stays_ahead = has_ended or has_no_plan or run.status in ("cancelled", "terminated")
        if is_rewound and stays_ahead and self._conversation.activity_per == "node":
            self._count("steps lost with a restore", (expected - found).total())
            return
        self._expect(not expected - found, "lost row", where)
        self._expect(run.status != "completed" or not found - expected, "doubled row", where)

    async def _check_history(self, histories, rows):
        accepted = {}
        for history in histories:
            closing = history.events[-1].WhichOneof("attributes")
            self._expect(closing.startswith("workflow_execution"), "unfinished run", history.run_id)
            if (
                await self._oracle.claims_resolve(history)
                and self._conversation.activity_per == "node"
            ):
                accepted |= await self._oracle.accepted(history)
            scheduled = {
                e.activity_id for e in events_of(history, "activity_task_scheduled").values()
            }
            for row in rows:
                if row["run_id"] == history.run_id and row["kind"] == "activity":
                    key = row["run_id"], row["activity_id"]
                    is_known = (
                        key in accepted if row["status"] == "completed" else key[1] in scheduled
                    )
                    self._expect(is_known, "row without an activity", f"{key} {row['status']}")
        for key, step in accepted.items():
            found = [row for row in rows if (row["run_id"], row["activity_id"]) == key]
            if self._expect(len(found) == 1, "doubled row" if found else "lost row", key):
                wrong = [
                    n for n in ("node", "attempt", "status", "delta") if found[0][n] != step[n]
                ]
                self._expect(not wrong, "wrong row", f"{key}: {wrong}")


def _nonces(messages):
    return Counter(message["nonce"] for message in messages)
