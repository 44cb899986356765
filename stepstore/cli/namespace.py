"""The command that shows and changes what the store knows of its namespaces."""

from typing import TYPE_CHECKING, Annotated

import typer

from stepstore.cli.context import Json, Local, Namespace, asynchronous, open_store
from stepstore.cli.output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from stepstore.retention.namespaces import NamespaceInfo

_KINDS = "schedules, activities (standalone ones) or nexus-operations"

app = typer.Typer()


@app.command("namespace")
@asynchronous
async def show_or_update(
    namespace: Namespace = None,
    codec: Annotated[
        bool | None,
        typer.Option("--codec/--no-codec", help="Whether a process needs a codec to write."),
    ] = None,
    decode: Annotated[
        bool, typer.Option("--decode", help="With --no-codec: store encoded content unencoded.")
    ] = False,
    redact: Annotated[
        bool | None,
        typer.Option("--redact/--no-redact", help="Whether copies for SQL need `redact`."),
    ] = None,
    export: Annotated[
        bool | None,
        typer.Option("--export/--no-export", help="Whether a History Export needs the blobs."),
    ] = None,
    unused: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help=f"State that you use no {_KINDS}.")
    ] = None,
    used: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Take that statement back.")
    ] = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show what the store knows of each namespace, or change the rules of one."""
    changes = decode or unused or used or (codec, redact, export) != (None, None, None)
    async with open_store(namespace=namespace, local=local) as opened:
        if changes:
            with progress() as told:
                updated = await opened.store.update_namespace(
                    namespace,
                    codec=codec,
                    decode=decode,
                    redact=redact,
                    export=export,
                    unused=unused or (),
                    used=used or (),
                    progress=told,
                )
            found = [updated]
        else:
            known = await opened.store.namespaces()
            found = [each for each in known if namespace in (None, each.name)]
    (print_json if as_json else _show)(found)


def _show(found: list["NamespaceInfo"]) -> None:
    if not found:
        say("No such namespace has used this store.")
        return
    answers = {True: "yes", False: "no", None: "not stated"}
    print_table(
        ("namespace", "claims", "codec", "redact", "cloud", "export", "unused", "cluster/UUID"),
        (
            (
                n.name,
                *(answers[x] for x in (n.in_temporal, n.codec, n.redact, n.on_cloud, n.export)),
                " ".join(n.unused),
                " ".join(n.identities),
            )
            for n in found
        ),
    )
