"""Prints what retention did or would do, and why the rest stays."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING

from stepstore._util.text import escape_id, human_bytes, printable
from stepstore._util.times import human_duration
from stepstore.cli.output import say

if TYPE_CHECKING:
    from stepstore.imports.backfill import BackfillReport
    from stepstore.retention.erase import ErasePlan
    from stepstore.retention.gc import Amount, GcPlan
    from stepstore.retention.prune import PrunePlan
    from stepstore.retention.rekey import RekeyReport
    from stepstore.retention.verify import VerifyReport

_DRY_RUN = "This was a dry run. Add --apply to do it."
_MOST_LINES = 50


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _memories(number: int) -> str:
    return f"{number:,} {'memory' if number == 1 else 'memories'}"


def _amount(amount: "Amount", noun: str = "blob") -> str:
    return f"{_count(amount.count, noun)} ({human_bytes(amount.bytes)})"


def _section(title: str, items: Iterable[str]) -> None:
    if lines := list(items):
        say(f"{title}:")
        for line in lines[:_MOST_LINES]:
            say(f"  {printable(line)}")
        if len(lines) > _MOST_LINES:
            say(f"  and {len(lines) - _MOST_LINES:,} more, which --json lists")


def show_gc(plan: "GcPlan", grace: timedelta) -> None:
    verb = "Deleted" if plan.applied else "Would delete"
    say(f"{verb} {_amount(plan.deleted)}.")
    if plan.orphans.count:
        say(f"{verb} {_amount(plan.orphans, 'object')} whose writer died.")
    if plan.memories:
        say(f"{verb} {_memories(plan.memories)} whose TTL has run out.")
    if plan.rewritten:
        say(f"Stored {_count(plan.rewritten, 'blob')} again, to release their bases.")
    later = f" at least {human_duration(grace)} later" if grace else ""
    reasons = (
        (plan.claimed, "that Temporal holds claims on"),
        (plan.pinned, "that steps or checkpoints need; `stepstore prune` releases those"),
        (plan.bases, "that other blobs depend on"),
        (plan.waiting, f"that nothing needs; one `gc --apply` notes them, one{later} deletes them"),
    )
    _section("Kept", (f"{_amount(amount)} {why}" for amount, why in reasons if amount.count))
    _section("Left for a later sweep", (f"{what}: {why}" for what, why in plan.failures.items()))
    if not plan.applied:
        say(_DRY_RUN)


def _namespaces(names: list[str]) -> str:
    return f"namespace{'s' * (len(names) > 1)} {', '.join(map(escape_id, names))}"


def show_prune(plan: "PrunePlan") -> None:
    if not plan.namespaces:
        say("There is nothing to prune: no namespace has used this store yet.")
        return
    say(
        f"{'Pruned' if plan.applied else 'Would prune'} {_count(plan.sessions, 'session')} "
        f"in {_namespaces(plan.namespaces)}: "
        f"{_count(plan.steps, 'step')}, {_count(plan.checkpoints, 'checkpoint')}, "
        f"{human_bytes(plan.bytes)}."
    )
    for name in plan.examples:
        say(f"  {escape_id(name)}")
    if more := plan.sessions - len(plan.examples):
        say(f"  and {more:,} more")
    reasons = (
        (plan.kept_active, "used too recently"),
        (plan.kept_open, "with a run that is open, or that `stepstore reconcile` has yet to read"),
        (plan.kept_waiting, "waiting for approval; --include-waiting prunes those too"),
        (plan.kept_unreadable, "whose newest checkpoint is damaged; see `stepstore verify --deep`"),
        (plan.kept_held, "on hold"),
        (plan.kept_other_graph, "of another graph"),
    )
    _section("Kept", (f"{_count(number, 'session')} {why}" for number, why in reasons if number))
    if not plan.applied:
        say(_DRY_RUN)
    elif plan.sessions:
        say("`stepstore gc` frees their blobs once Temporal holds no claim on them.")


def show_erase(plan: "ErasePlan") -> None:
    say(
        f"{'Erased' if plan.applied else 'Would erase'} {_count(plan.steps, 'step')}, "
        f"{_count(plan.checkpoints, 'checkpoint')} and {_count(plan.blobs, 'blob')} "
        f"({human_bytes(plan.bytes)}) in {_namespaces([plan.namespace])}."
    )
    if plan.memories:
        say(f"{'Erased' if plan.applied else 'Would erase'} {_memories(plan.memories)} too.")
    _section("Sessions", map(escape_id, plan.sessions))
    if plan.rewritten:
        verb = "Encoded" if plan.applied else "Would encode"
        say(f"{verb} again {_count(plan.rewritten, 'blob')} of others that depended on them.")
    _section(f"{'Deleted' if plan.applied else 'Would delete'} from Temporal", plan.workflows)
    _section("Still readable in Temporal without --delete-workflows", plan.kept_workflows)
    _section("Not erased", plan.not_reached)
    _section("In the way", plan.obstacles)
    if not (plan.applied or plan.obstacles):
        say(_DRY_RUN)


def show_held(names: list[str], released: bool) -> None:
    _section(
        f"{'Released' if released else 'Held'} {_count(len(names), 'session')}",
        map(escape_id, names),
    )


def show_backfill(report: "BackfillReport") -> None:
    say(f"Filled in the messages of {_count(report.sessions, 'session')}.")
    _section(
        "Left for another try", (f"{escape_id(s)}: {why}" for s, why in report.failures.items())
    )


def show_verify(report: "VerifyReport", deep: bool) -> None:
    checked = f"{'Read' if deep else 'Checked'} {_count(report.blobs, 'blob')}"
    if report.memories:
        checked += f" and {_memories(report.memories)}"
    if report.ok:
        say(f"{checked}. Every claim, step and checkpoint resolves.")
        return
    problems = len(report.problems) + len(report.unreadable_memories)
    say(f"{checked}, and found {_count(problems, 'problem')}.")
    _section("Blobs", (f"{blob} {problem}" for blob, problem in report.problems.items()))
    _section("Memories", report.unreadable_memories)
    _section("Runs affected", report.runs)
    _section("Sessions affected", report.sessions)


def show_rekey(report: "RekeyReport") -> None:
    say(f"Encoded {_count(report.keys, 'key')} and {_count(report.bodies, 'blob')} again.")
    if report.memories:
        say(f"Encoded {_memories(report.memories)} again.")
    if report.copies:
        say(f"Cleared or redacted the plain SQL copy of {_count(report.copies, 'step')}.")
    if report.plain_namespaces:
        say(f"Left plain, for want of a codec: {_namespaces(report.plain_namespaces)}.")
    _section(
        "Still in S3 under the old key, until gc can delete them",
        (f"{url}: {why}" for url, why in report.failures.items()),
    )
    say("Temporal's histories and your backups stay as they were written, and need the old key.")
