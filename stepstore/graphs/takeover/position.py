"""Works out where the loops of an old run stood, in the form of `runner/carrying.py`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import ormsgpack

from stepstore.checkpoints.records import Saved, TaskWrites
from stepstore.graphs.takeover import opaque
from stepstore.graphs.takeover.old_workflow import OldHistory, OldTask
from stepstore.upstream import keys
from stepstore.upstream.channels import ERROR, INTERRUPT, NULL_TASK_ID, RESUME
from stepstore.values.plain import Typed, typed_value
from stepstore.values.serializer import StrictSerializer

_UNFINISHED = {INTERRUPT, RESUME, ERROR}
_DEFAULT_RECURSION_LIMIT = 10_000


@dataclass(frozen=True)
class Position:
    history: OldHistory
    run_id: str
    """That of the old workflow's last run."""
    heads: Mapping[str, Saved]
    """The root graph's last checkpoint, and that of each loop which has written since."""
    own_writes: Mapping[str, Sequence[TaskWrites]]
    """What the run has written on those and between them, by checkpoint id."""
    given: Mapping[str, Mapping[str, Typed]]
    """The state that each loop's nodes were given, where one has started from its last checkpoint."""

    def pack(self) -> bytes:
        """The run's state, in format 1 of a `CommittedState`."""
        heads = {ns: head for ns, head in self.heads.items() if self._is_open(ns)}
        loops = {ns: self._loop(ns, head) for ns, head in heads.items()}
        carried: dict[str, Any] = {"loops": loops, "results": {}}
        for head in heads.values():
            carried["results"] |= self._unstored_results(head)
        if (resume := self._untaken_resume()) is not None:
            loops[""]["resume"] = resume
            asked = {key: ids for head in heads.values() for key, ids in _questions(head).items()}
            carried["resume"] = _embedded((asked, None))
        return ormsgpack.packb([1, 1, 0, "node", opaque.dump(carried)])

    def _loop(self, ns: str, head: Saved) -> dict[str, Any]:
        tasks, before = self._tasks[head.address.id], self._continued.get(ns, {})
        own = self.own_writes.get(head.address.id, ())
        # A node that may have begun is a retry, in which a graph that it had called goes on.
        begun = dict.fromkeys(self._begun[ns], 1)
        loop = {
            "checkpoint_id": head.parent_id if self._is_unused(head) else head.address.id,
            "stop": self._stop(ns, head),
            "started_at": _embedded(datetime.now(UTC)),
            "replays": self._replays(head),
            "attempts": begun,
            "reissued": begun,
            "has_values": True,
            "ended": {
                task_id: ("asked", None) for task_id, _, writes in own if INTERRUPT in dict(writes)
            },
            **self._inherited,
        }
        if before.get("resumes"):
            loop["answers"] = before["resumes"]
        # An UntrackedValue, or a value that was changed in place, is in no checkpoint.
        if ns in self.given:
            given = self.given[ns].items()
            loop["values"] = {k: v for k, v in given if tuple(v) != head.values.get(k)}
        elif before.get("values") and head.saved_by != self.run_id:
            loop["values"] = {name: opaque.dump(each) for name, each in before["values"].items()}
        if loop["replays"]:
            loop["answers"] = {each.given.task_id: each.setting["resumed"] for each in tasks}
        return loop

    def _is_open(self, ns: str) -> bool:
        """A subgraph with `checkpointer=True` has the same namespace again in its next call."""
        parents = _metadata(self.heads[ns]).get("parents") if ns else None
        if not parents:
            return not ns
        if any(
            key not in self.heads or self.heads[key].address.id != parents[key] for key in parents
        ):
            return False
        node, _, task_id = ns.rpartition("|")[2].partition(":")
        return not any(
            key == task_id if task_id else path.endswith(f", {node}")
            for key, path in _finished(self.heads[max(parents, key=len)].writes).items()
        )

    def _is_unused(self, head: Saved) -> bool:
        """Whether nothing has run from a checkpoint of this run's, perhaps because of a breakpoint.

        Going on from there would pass the breakpoint. So the loop makes that checkpoint again,
        from the pending writes of the one before.
        """
        id, is_own = head.address.id, head.saved_by == self.run_id
        is_used = self._tasks[id] or head.writes or id in self._parents
        return is_own and not is_used and _metadata(head).get("source") == "loop"

    def _replays(self, head: Saved) -> bool:
        """Whether the checkpoint's pending writes are from an earlier run, and do not count."""
        tasks = self._tasks[head.address.id]
        is_afresh = any(each.setting.get("may_have_run") is False for each in tasks)
        return is_afresh and head.saved_by != self.run_id

    def _stop(self, ns: str, head: Saved) -> int:
        """The step at which the recursion limit ends the loop."""
        settings = [each.setting for each in reversed(self.history.tasks) if each.setting]
        stops = [each["stop"] for each in settings if each["loop_ns"] == ns]
        stops += [self._continued[ns]["stop"]] if ns in self._continued else []
        # With `checkpointer=True`, a stop that lies behind is that of an earlier call.
        step = _metadata(head)["step"]
        if stops and (not ns or stops[0] > step):
            return int(stops[0])
        config = settings[0]["config"] if settings else self.history.arguments["config"]
        return int(step + (config.get("recursion_limit") or _DEFAULT_RECURSION_LIMIT) + 2)

    def _unstored_results(self, head: Saved) -> dict[str, bytes]:
        stored = {} if self._replays(head) else _finished(head.writes)
        return {
            each.given.task_id: each.result
            for each in self._tasks[head.address.id]
            if each.result and each.given.role != "routers" and each.given.task_id not in stored
        }

    def _untaken_resume(self) -> Any:
        """The store keeps a `Command`'s resume value also once a task has taken it."""
        resumes = [
            (task_id, value)
            for calls in self.own_writes.values()
            for task_id, _, writes in calls
            for name, value in writes
            if name == RESUME
        ]
        is_untaken = resumes and all(task_id == NULL_TASK_ID for task_id, _ in resumes)
        return opaque.load(resumes[0][1]) if is_untaken else None

    @cached_property
    def _continued(self) -> dict[str, dict[str, Any]]:
        """What each loop handed over when the workflow last continued as new."""
        return dict(self.history.arguments.get("carried", {}).get("loops", {}))

    @cached_property
    def _inherited(self) -> dict[str, Any]:
        """What the root graph tells all its subgraphs."""
        for each in reversed(self.history.tasks):
            if each.setting:
                given = each.setting["config"]["configurable"]
                flags = {
                    key: given[key] for key in (keys.RESUMING, keys.RESUME_MAP) if key in given
                }
                return {"flags": flags, "replay": each.setting.get("replay")}
        root = self._continued.get("", {})
        return {"flags": {keys.RESUMING: root.get("resuming")}, "replay": root.get("replay")}

    @cached_property
    def _tasks(self) -> defaultdict[str, list[OldTask]]:
        """By checkpoint id."""
        found = defaultdict(list)
        for each in self.history.tasks:
            found[each.given.checkpoint_id].append(each)
        return found

    @cached_property
    def _parents(self) -> set[str]:
        """The checkpoints from which a subgraph has started."""
        return {
            id for head in self.heads.values() for id in _metadata(head).get("parents", {}).values()
        }

    @cached_property
    def _begun(self) -> defaultdict[str, set[str]]:
        """The ids of the tasks that may have begun, by the namespace of their loop."""
        found, inner = defaultdict(set), list(self.heads)
        for ns, head in self.heads.items():
            for each in self._tasks[head.address.id]:
                if each.setting and not each.result:
                    found[ns].add(each.given.task_id)
                    inner.append(each.setting["config"]["configurable"]["checkpoint_ns"])
        for ns, task_id in (pair for each in inner for pair in _tasks_around(each)):
            found[ns].add(task_id)
        return found


def _tasks_around(ns: str) -> Iterator[tuple[str, str]]:
    """For `a:1|b:2`, the task 1 of the root graph and the task 2 of `a:1`."""
    parts = ns.split("|")
    for depth, part in enumerate(parts):
        if ":" in part:
            yield "|".join(parts[:depth]), part.partition(":")[2]


def _metadata(head: Saved) -> dict[str, Any]:
    return dict(typed_value(head.metadata))


def _finished(calls: Sequence[TaskWrites]) -> dict[str, str]:
    """The path of each task that has returned."""
    return {
        task_id: path
        for task_id, path, writes in calls
        if not (names := dict(writes).keys()) <= _UNFINISHED and ERROR not in names
    }


def _questions(head: Saved) -> dict[str, set[str]]:
    """The ids of the interrupts that each task is waiting on."""
    finished = _finished(head.writes)
    return {
        task_id: {each.get("id") for each in typed_value(value)}
        for task_id, _, writes in head.writes
        for name, value in writes
        if name == INTERRUPT and task_id not in finished
    }


def _embedded(value: Any) -> Any:
    return opaque.load(StrictSerializer(()).dumps_typed(value))
