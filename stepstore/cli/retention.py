"""The commands that delete, protect and check what is stored."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from stepstore._util.text import escape_id
from stepstore._util.times import parse_duration
from stepstore.cli import maintenance, plans
from stepstore.cli.context import (
    Apply,
    Json,
    Label,
    Local,
    Namespace,
    asynchronous,
    labels_of,
    open_store,
)
from stepstore.cli.maintenance import ContentOnly, Grace, Graph, IncludeWaiting, KeepCheckpoints
from stepstore.cli.output import print_json, print_table, progress, say
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from stepstore.sessions.records import Hold

T = TypeVar("T")

app = typer.Typer()


def _finish(result: T, as_json: bool, show: Callable[[T], None], failed: object = False) -> None:
    if as_json:
        print_json(result)
    else:
        show(result)
    if failed:
        raise typer.Exit(1)


# None of these connects with the plugin, which would record even a wrong cluster as the store's own.


@app.command()
@asynchronous
async def gc(
    grace: Grace = "24h",
    apply: Apply = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Accept this Temporal cluster as the store's only one.")
    ] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Delete the blobs that nothing needs."""
    period = parse_duration(grace)
    async with open_store(temporal=True, local=local) as opened:
        with progress() as told:
            plan = await opened.store.gc(grace=period, apply=apply, adopt=adopt, progress=told)
    _finish(plan, as_json, lambda plan: plans.show_gc(plan, period), plan.failures)


@app.command()
@asynchronous
async def prune(
    older_than: Annotated[str, typer.Option(help="How long a session was idle, such as 90d.")],
    namespace: Namespace = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", help="Prune every namespace of the store.")
    ] = False,
    graph: Graph = None,
    label: Label = None,
    keep_checkpoints: KeepCheckpoints = None,
    content_only: ContentOnly = False,
    include_waiting: IncludeWaiting = False,
    apply: Apply = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Expire the history and checkpoints of idle sessions."""
    age = parse_duration(older_than)
    async with open_store(local=local) as opened:
        with progress() as told:
            plan = await opened.store.prune(
                older_than=age,
                namespace=namespace,
                all_namespaces=all_namespaces,
                graph=graph,
                labels=labels_of(label),
                keep_checkpoints=keep_checkpoints,
                content_only=content_only,
                include_waiting=include_waiting,
                apply=apply,
                progress=told,
            )
    _finish(plan, as_json, plans.show_prune, plan.kept_unreadable)


@app.command()
@asynchronous
async def erase(
    sessions: Annotated[
        list[str] | None, typer.Argument(help="Ids, as `stepstore sessions` lists them.")
    ] = None,
    label: Label = None,
    delete_workflows: Annotated[
        bool,
        typer.Option("--delete-workflows", help="First delete its closed workflows from Temporal."),
    ] = False,
    namespace: Namespace = None,
    apply: Apply = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Remove sessions entirely, from Postgres and S3."""
    try:
        labels = labels_of(label)
    except ConfigurationError as error:
        raise ConfigurationError(f"{error} Nothing was deleted.") from None
    async with open_store(temporal=True, namespace=namespace, local=local) as opened:
        names = [await opened.store.history.resolve(typed) for typed in sessions or ()]
        with progress() as told:
            plan = await opened.store.erase(
                also=names,
                labels=labels,
                delete_workflows=delete_workflows,
                apply=apply,
                progress=told,
            )
    _finish(plan, as_json, plans.show_erase, plan.obstacles)


@app.command()
@asynchronous
async def hold(
    session: Annotated[str | None, typer.Argument(help="The session's id.")] = None,
    label: Label = None,
    release: Annotated[bool, typer.Option("--release", help="End the session's hold.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List every hold.")] = False,
    reason: Annotated[str | None, typer.Option(help="A note that --list shows.")] = None,
    namespace: Namespace = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Protect a session from prune and erase."""
    labels = labels_of(label)
    if (
        listing + (session is not None) + bool(labels) != 1
        or listing + release + (reason is not None) > 1
    ):
        raise ConfigurationError(
            "Write one of `hold SESSION [--reason TEXT]`, `hold SESSION --release` "
            "and `hold --list`. `--label KEY=VALUE` may stand for SESSION."
        )
    async with open_store(namespace=namespace, local=local) as opened:
        store = opened.store
        if listing:
            holds = [each for each in await store.holds() if namespace in (None, each.namespace)]
            _finish(holds, as_json, _show_holds)
            return
        if session is None:
            change = store.release if release else partial(store.hold, reason=reason)
            names = await change(labels=labels)
            held = {"namespace": store.namespace, "sessions": names, "held": not release}
            _finish(held, as_json, lambda _: plans.show_held(names, release))
            return
        name = await store.history.resolve(session)
        await (store.release(name) if release else store.hold(name, reason=reason))
        result = {"namespace": store.namespace, "session_id": name, "held": not release}
    state = "no longer held" if release else "held: prune and erase will leave it alone"
    _finish(result, as_json, lambda _: say(f"Session {escape_id(name)} is {state}."))


def _show_holds(holds: list["Hold"]) -> None:
    if not holds:
        say("No session is held.")
        return
    print_table(
        ("namespace", "session", "since", "reason"),
        ((h.namespace, escape_id(h.session_id), h.placed_at, h.reason) for h in holds),
    )


@app.command()
@asynchronous
async def verify(
    deep: Annotated[
        bool, typer.Option("--deep", help="Read every body and check its digest.")
    ] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Check that every claim, step and checkpoint resolves."""
    async with open_store(temporal=True, local=local) as opened:
        with progress() as told:
            report = await opened.store.verify(deep=deep, progress=told)
    _finish(report, as_json, lambda report: plans.show_verify(report, deep), not report.ok)


@app.command()
@asynchronous
async def rekey(local: Local = False, as_json: Json = False) -> None:
    """Encode keys and bodies again with the codec's current key."""
    async with open_store(local=local) as opened:
        with progress() as told:
            report = await opened.store.rekey(progress=told)
    _finish(report, as_json, plans.show_rekey, report.failures)


@app.command()
@asynchronous
async def backfill(
    namespace: Namespace = None, local: Local = False, as_json: Json = False
) -> None:
    """Index the sessions that an earlier release stored, and list what they lack."""
    async with open_store(namespace=namespace, local=local) as opened:
        with progress() as told:
            report = await opened.store.backfill(progress=told)
    _finish(report, as_json, plans.show_backfill, report.failures)


app.command()(maintenance.worker)
app.command()(maintenance.schedule)
