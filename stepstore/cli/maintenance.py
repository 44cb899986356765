"""The commands that run retention on a Temporal Schedule."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepstore._util.settings import API_QUEUE, MAINTENANCE, from_environment
from stepstore.cli.api import ACTIVITY_PER, ActivityPer, run_graphs
from stepstore.cli.context import Json, Local, Namespace, asynchronous, open_store
from stepstore.cli.output import note, print_json, say
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from temporalio.client import Client

Grace = Annotated[
    str, typer.Option(help="How long a blob must have been unneeded before it is deleted.")
]
Graph = Annotated[str | None, typer.Option(help="Prune only sessions that used just this graph.")]
KeepCheckpoints = Annotated[
    int | None, typer.Option(help="Keep the session, and only this many of its last checkpoints.")
]
ContentOnly = Annotated[
    bool, typer.Option("--content-only", help="Drop content, and keep timings and counts.")
]
IncludeWaiting = Annotated[
    bool, typer.Option("--include-waiting", help="Also prune sessions that wait for approval.")
]
TaskQueue = Annotated[str, typer.Option(help="The task queue, and the schedule's id.")]


async def _connect() -> "Client":
    """Connect without the plugin, which would record even a wrong cluster as the store's own."""
    from temporalio.converter import DataConverter

    from stepstore._util import temporal

    converter = from_environment().get("data_converter") or DataConverter.default
    client = await temporal.connect(data_converter=converter)
    await temporal.Namespace(client.service_client, client.namespace).describe()
    return client


@asynchronous
async def worker(
    graphs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run the graphs of this langgraph.json.")
    ] = None,
    activity_per: Annotated[
        ActivityPer | None, typer.Option(help=f"With --graphs. {ACTIVITY_PER} Default: run.")
    ] = None,
    task_queue: Annotated[
        str | None, typer.Option(help=f"Default: {MAINTENANCE}, or with --graphs {API_QUEUE}.")
    ] = None,
    namespace: Namespace = None,
    local: Local = False,
) -> None:
    """Run the worker for scheduled reconcile, prune and gc, or with --graphs one for an app."""
    from stepstore.workers.maintenance import maintenance_worker

    if graphs:
        per = activity_per or ActivityPer.run
        await run_graphs(graphs, per, task_queue or API_QUEUE, namespace, local)
        return
    if activity_per:
        raise ConfigurationError("--activity-per goes with --graphs.")
    task_queue = task_queue or MAINTENANCE
    async with open_store(temporal=True, namespace=namespace, local=local) as opened:
        client = await _connect()
        async with maintenance_worker(opened.store, client, task_queue=task_queue):
            note(f"Serving {task_queue} in namespace {client.namespace}. Ctrl-C stops it.")
            stopped = asyncio.Event()
            # A failing worker cancels this task too, and raises its own error on the way out.
            with suppress(asyncio.CancelledError):
                await stopped.wait()


@asynchronous
async def schedule(
    every: Annotated[str, typer.Option(help="The time between runs.")] = "1h",
    grace: Grace = "24h",
    prune_older_than: Annotated[
        str | None, typer.Option(help="Also prune this namespace's sessions idle for that long.")
    ] = None,
    graph: Graph = None,
    keep_checkpoints: KeepCheckpoints = None,
    content_only: ContentOnly = False,
    include_waiting: IncludeWaiting = False,
    now: Annotated[bool, typer.Option("--now", help="Also start a run at once.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the schedule.")] = False,
    task_queue: TaskQueue = MAINTENANCE,
    namespace: Namespace = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Create or replace the Temporal Schedule that `stepstore worker` serves."""
    from stepstore.workers.maintenance import Chores, delete_schedule, set_schedule

    chores = Chores(grace, prune_older_than, graph, keep_checkpoints, content_only, include_waiting)
    chores.check()
    async with open_store(temporal=True, namespace=namespace, local=local):
        client = await _connect()
        if delete:
            await delete_schedule(client, task_queue=task_queue)
            outcome = "deleted"
        else:
            new = await set_schedule(
                client, chores, every=every, task_queue=task_queue, run_now=now
            )
            outcome = "created" if new else "updated"
    if as_json:
        settings = {} if delete else {"every": every, **vars(chores)}
        print_json(
            {"schedule": task_queue, "namespace": client.namespace, "outcome": outcome} | settings
        )
        return
    say(f"{outcome.capitalize()} schedule {task_queue} in namespace {client.namespace}.")
    if not delete:
        pruning = f", prune sessions idle for {prune_older_than}," if prune_older_than else ""
        say(f"Every {every}, `stepstore worker` will reconcile{pruning} and gc (grace {grace}).")
        if not prune_older_than:
            say("History is kept for ever. Add --prune-older-than to expire it.")
