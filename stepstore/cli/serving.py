"""`stepstore serve`."""

import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from stepstore._util.settings import variable
from stepstore.cli.context import Namespace, asynchronous, needing_extra, open_store
from stepstore.cli.output import say
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from stepstore.local import LocalStack

app = typer.Typer()


@app.command()
@asynchronous
async def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8240,
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="STEPSTORE_TOKEN", help="A secret that callers must give.")
    ] = None,
    temporal_ui: Annotated[
        str | None,
        typer.Option(envvar="STEPSTORE_TEMPORAL_UI", help="Its URL. Default: the local stack's."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another host name to answer to. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Another site that may call it. Repeatable.")
    ] = None,
    namespace: Namespace = None,
) -> None:
    """Browse sessions and steps, and serve offloaded payloads to Temporal's UI and CLI."""
    with needing_extra("web", "The viewer"):
        from stepstore.web import access, create_app, server

    if not (token or access.is_loopback(host)):
        raise ConfigurationError(
            f"Others can reach {host or 'every address'}, so the viewer needs a token. "
            + access.SET_A_TOKEN
        )
    async with open_store(temporal=True, namespace=namespace) as opened:
        if not token and await opened.store.namespace_hides_content():
            raise ConfigurationError(access.HIDDEN_CONTENT_NEEDS_TOKEN)
        origins = list(allow_origin or [])
        if local_ui := ui_of_local_stack(opened.stack):
            origins += [local_ui, local_ui.replace("127.0.0.1", "localhost")]
        viewer = create_app(
            opened.store,
            token=token,
            hosts=[*filter(None, [host]), *(allow_host or [])],
            origins=origins,
            temporal_ui=temporal_ui or local_ui,
        )
        with server.listen(host, port) as listener:
            url, running = server.url_of(listener), server.server_for(viewer)
            # uvicorn raises its signal again once it has stopped, which would cut the clean-up short.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, lambda *_: setattr(running, "should_exit", True))
            say(f"Viewer:       {url}/")
            say(f"Codec server: {url}")
            if temporal_ui or local_ui:
                say(f"Temporal UI:  {temporal_ui or local_ui}")
            await running.serve([listener])


def ui_of_local_stack(stack: "LocalStack | None") -> str | None:
    """The local stack's UI, if its Temporal is the one in use. Another command may have started it."""
    address = variable("TEMPORAL_ADDRESS")
    if stack:
        return stack.temporal_ui if address == stack.temporal_address else None
    with suppress(ModuleNotFoundError):
        from stepstore.local import LocalStack

        if address and (shared := LocalStack()).temporal.find():
            with shared:
                return ui_of_local_stack(shared)
    return None
