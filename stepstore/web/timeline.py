"""Lays a page of steps out on a time axis."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby

from stepstore.history.records import Attempt, Fork, Run, Step

_NOTABLE_PAUSE = timedelta(seconds=5)
# No idle stretch is drawn longer than this share of the busy time, or a night's wait for an
# approval would shrink every step to a dot.
_LONGEST_GAP = 0.15
_NARROWEST_BAR = 0.5
_MOST_ATTEMPTS = 50

Span = tuple[datetime, datetime]


@dataclass(frozen=True, slots=True)
class Bar:
    left: float
    width: float
    status: str
    title: str = ""


@dataclass(frozen=True, slots=True)
class Line:
    step: Step
    bars: list[Bar]
    branches: int
    """How many tasks ran side by side in its superstep."""
    opens_superstep: bool


@dataclass(frozen=True, slots=True)
class Wait:
    for_answer: bool
    duration: timedelta
    bar: Bar | None
    """None while it goes on."""


@dataclass(slots=True)
class Section:
    """Consecutive steps of one run, or from outside Temporal."""

    run: Run | None
    started_at: datetime
    in_workflow: bool = True
    rows: list[Line | Wait | Fork] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)


class Axis:
    def __init__(self, spans: Sequence[Span]) -> None:
        busy: list[Span] = []
        for start, end in sorted(spans):
            if busy and start <= busy[-1][1]:
                start, before = busy.pop()
                end = max(end, before)
            busy.append((start, end))
        longest_gap = max(sum((b - a).total_seconds() for a, b in busy) * _LONGEST_GAP, 0.001)
        self._times = [moment for span in busy for moment in span]
        self._offsets = [0.0]
        for index in range(1, len(self._times)):
            seconds = (self._times[index] - self._times[index - 1]).total_seconds()
            self._offsets.append(
                self._offsets[-1] + (seconds if index % 2 else min(seconds, longest_gap))
            )

    def bar(self, span: Span, status: str, title: str = "") -> Bar:
        left = min(self._percent(span[0]), 100 - _NARROWEST_BAR)
        width = max(self._percent(span[1]) - left, _NARROWEST_BAR)
        return Bar(round(left, 2), round(width, 2), status, title)

    def _percent(self, moment: datetime) -> float:
        """Only for a moment within one of the spans."""
        index = bisect_right(self._times, moment) - 1
        place = self._offsets[index] + (moment - self._times[index]).total_seconds()
        return 100 * place / (self._offsets[-1] or 1)


def _span(tried: Step | Attempt, now: datetime) -> Span:
    end = tried.ended_at or (now if tried.status == "running" else tried.started_at)
    return tried.started_at, max(end, tried.started_at)


def _superstep(step: Step) -> object:
    if step.kind == "update" or not step.checkpoint_id:
        return step.number
    return step.run_id, step.checkpoint_ns, step.checkpoint_id


def agent_names(steps: Sequence[Step], order: Sequence[str]) -> dict[str, str]:
    """By checkpoint namespace. Runs of one agent that overlap are numbered, as in `researcher #2`.

    The numbers follow the `order` of the conversation, as far as that has them.
    """
    places = {ns: place for place, ns in enumerate(order)}
    names: dict[str, str] = {}
    for _, within in groupby(steps, lambda step: step.agent is not None):
        runs: dict[str, list[str]] = defaultdict(list)
        for step in within:
            if step.agent and step.checkpoint_ns not in names:
                names[step.checkpoint_ns] = step.agent
                runs[step.agent].append(step.checkpoint_ns)
        for agent, namespaces in runs.items():
            if len(namespaces) > 1:
                namespaces.sort(key=lambda ns: places.get(ns, len(places)))
                names |= {ns: f"{agent} #{n + 1}" for n, ns in enumerate(namespaces)}
    return names


def _by_agent(steps: Sequence[Step], order: Sequence[str]) -> list[Step]:
    """Subagents that work side by side take turns in time. Put each one's steps together."""
    ordered: list[Step] = []
    ranks = {ns: rank for rank, ns in enumerate(order)}
    for _, within in groupby(steps, lambda step: step.agent is not None):
        first_seen: dict[str, int] = {}
        places = {}
        for step in (group := list(within)):
            path = step.checkpoint_ns.split("|")
            graphs = ["|".join(path[: depth + 1]) for depth in range(len(path))]
            rank = next((ranks[graph] for graph in graphs if graph in ranks), len(ranks))
            firsts = [first_seen.setdefault(graph, step.number) for graph in graphs]
            places[step.number] = [rank, *firsts, step.number]
        ordered += sorted(group, key=lambda step: places[step.number])
    return ordered


def lay_out(
    steps: Sequence[Step],
    attempts: Mapping[str, Sequence[Attempt]],
    runs: Sequence[Run],
    forks: Sequence[Fork],
    order: Sequence[str],
    *,
    now: datetime,
    waiting: bool,
    is_first: bool,
    is_last: bool,
) -> list[Section]:
    """`attempts` has those of the retried steps, by key, and `order` the subagents' namespaces as
    the conversation lists them. `waiting` ends it on an open wait.
    """
    runs_by_id: dict[str | None, Run] = {run.run_id: run for run in runs}
    tries: dict[int, Sequence[Step | Attempt]] = {
        step.number: attempts.get(step.key, ())[-_MOST_ATTEMPTS:] or (step,) for step in steps
    }
    spans = {number: [_span(each, now) for each in tried] for number, tried in tries.items()}
    axis = Axis([span for each in spans.values() for span in each])
    # An interrupted task runs again in the same superstep, and is still one branch.
    tasks = {(_superstep(step), step.node, step.task_path) for step in steps}
    branches = Counter(superstep for superstep, *_ in tasks)
    asked: dict[object, datetime] = {}
    sections: list[Section] = []
    latest: datetime | None = None
    unplaced = [f for f in forks if steps and (is_first or f.created_at >= steps[0].started_at)]
    for run_id, within in groupby(steps, lambda step: step.run_id):
        members, previous = _by_agent(list(within), order), None
        run = runs_by_id.get(run_id)
        sections.append(section := Section(run, (run or members[0]).started_at, bool(run_id)))
        section.graphs = list(dict.fromkeys(step.graph for step in members if step.graph))
        for step in members:
            own, superstep = spans[step.number], _superstep(step)
            start, end = min(span[0] for span in own), max(span[1] for span in own)
            while unplaced and unplaced[0].created_at <= end:
                section.rows.append(unplaced.pop(0))
            task = step.checkpoint_ns, step.node, step.task_path
            since = asked.pop(task, None)
            if since and since <= start:
                section.rows.append(Wait(True, start - since, axis.bar((since, start), "wait")))
            elif latest and start - latest >= _NOTABLE_PAUSE:
                section.rows.append(Wait(False, start - latest, axis.bar((latest, start), "wait")))
            bars = [
                axis.bar(span, each.status, f"Attempt {each.attempt}: {each.status}")
                for span, each in zip(own, tries[step.number], strict=True)
            ]
            section.rows.append(Line(step, bars, branches[superstep], superstep != previous))
            previous, latest = superstep, max(latest or end, end)
            # The node around a subagent is interrupted with it, and that is the same wait.
            if step.status == "interrupted" and not (
                step.agent and _has_interrupted_caller(step, steps)
            ):
                asked[task] = end
    if waiting and asked:
        sections[-1].rows.append(Wait(True, max(now - max(asked.values()), timedelta()), None))
    _add_runs_without_steps(sections, runs, steps, is_first=is_first, is_last=is_last)
    return sections


def _has_interrupted_caller(inner: Step, steps: Sequence[Step]) -> bool:
    node = inner.checkpoint_ns.partition(":")[0]
    return any(step.node == node and step.status == "interrupted" for step in steps)


def _add_runs_without_steps(
    sections: list[Section],
    runs: Sequence[Run],
    steps: Sequence[Step],
    *,
    is_first: bool,
    is_last: bool,
) -> None:
    """A run can fail before its first step, and that is worth seeing."""
    drawn = {section.run for section in sections}
    for run in runs:
        after_start = is_first or (steps and run.started_at >= steps[0].started_at)
        is_on_page = after_start and (is_last or run.started_at < steps[-1].started_at)
        if is_on_page and not run.steps and run not in drawn:
            earlier = sum(other.started_at <= run.started_at for other in sections)
            sections.insert(earlier, Section(run, run.started_at))
