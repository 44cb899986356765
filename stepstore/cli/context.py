"""What commands share: finding the store, running async code, and the common options."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec

import typer

from stepstore._util.settings import named_namespace, variable
from stepstore.cli.output import note
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from temporalio.client import Client

    from stepstore.local import LocalStack
    from stepstore.store import Stepstore

P = ParamSpec("P")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Apply = Annotated[bool, typer.Option("--apply", help="Do it. Without this, only print the plan.")]
Local = Annotated[
    bool, typer.Option("--local", help="Use the local stack, in place of STEPSTORE_DATABASE_URL.")
]
Label = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="Only sessions with this label. Repeatable."),
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: TEMPORAL_NAMESPACE, or default.")
]


@dataclass(frozen=True)
class Opened:
    store: "Stepstore"
    stack: "LocalStack | None"
    """The local stack, if no database is configured."""

    async def client(self) -> "Client":
        """A Temporal client with the store's plugin. The local stack gains its namespace."""
        from stepstore._util import temporal

        plain = await temporal.connect()
        if self.stack and self.stack.temporal_address == variable("TEMPORAL_ADDRESS"):
            await temporal.add_namespace(plain)
        # A worker would fail on a missing namespace too, but only once it is under way.
        await temporal.Namespace(plain.service_client, plain.namespace).describe()
        return await temporal.connect(plugins=[self.store.plugin()])


def labels_of(typed: list[str] | None) -> dict[str, str] | None:
    from stepstore.sessions.labels import parse_labels

    return parse_labels(typed)


def asynchronous(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Make a command of a coroutine. SIGTERM ends it as Ctrl-C does, with its clean-up."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        # A script's background job starts with SIGINT ignored. asyncio would then not handle it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        try:
            asyncio.run(command(*args, **kwargs))
            sys.stdout.flush()
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return run


@contextmanager
def needing_extra(extra: str, reason: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"{reason} needs the `{extra}` extra, and {error.name} is missing. "
            f"Install stepstore again as `pip install '.[{extra}]'`."
        ) from error


@contextmanager
def local_stack(*, temporal: bool, s3: bool = False) -> Iterator["LocalStack"]:
    """Start the local servers, and point this process's environment at them."""
    with needing_extra("local", "With no STEPSTORE_DATABASE_URL, this uses the local stack, which"):
        from stepstore.local import LocalStack

    with LocalStack(say=note) as stack:
        stack.start_postgres()
        if temporal and not variable("TEMPORAL_ADDRESS"):
            stack.start_temporal()
            os.environ["TEMPORAL_ADDRESS"] = stack.temporal_address
        if (s3 or stack.has_s3_data) and not variable("STEPSTORE_S3_URL"):
            stack.start_s3()
            os.environ.update(stack.aws_environment, STEPSTORE_S3_URL=stack.s3_url)
            for other_login in ("AWS_SESSION_TOKEN", "AWS_PROFILE"):
                os.environ.pop(other_login, None)
        yield stack


@contextmanager
def configured_store(
    *,
    temporal: bool = False,
    namespace: str | None = None,
    local: bool | None = None,
    **overrides: Any,
) -> Iterator[Opened]:
    """The configured store, or else the local stack's. It is not open yet.

    `local` is a command's `--local` option. Only a command that has none, and so passes None,
    falls back on the local stack without being asked.
    """
    from stepstore.store import Stepstore

    namespace = named_namespace(namespace)
    is_configured = variable("STEPSTORE_DATABASE_URL") is not None
    if local is False and not is_configured:
        raise ConfigurationError(
            "STEPSTORE_DATABASE_URL is not set. Set it, or add --local to use the local stack."
        )
    if local and is_configured:
        raise ConfigurationError(
            "STEPSTORE_DATABASE_URL is set, and --local asks for the local stack. Drop one of them."
        )
    if namespace:
        os.environ["TEMPORAL_NAMESPACE"] = namespace
    sys.path.append(os.getcwd())  # For STEPSTORE_DATA_CONVERTER and STEPSTORE_REDACT.
    with ExitStack() as running:
        stack = None
        if not is_configured:
            stack = running.enter_context(local_stack(temporal=temporal))
            note(f"STEPSTORE_DATABASE_URL is not set, so this uses the local stack in {stack.home}")
            overrides["database_url"] = stack.database_url
        yield Opened(Stepstore.from_env(**overrides), stack)


@asynccontextmanager
async def open_store(
    *,
    temporal: bool = False,
    namespace: str | None = None,
    local: bool | None = None,
    **overrides: Any,
) -> AsyncIterator[Opened]:
    with configured_store(
        temporal=temporal, namespace=namespace, local=local, **overrides
    ) as opened:
        if opened.stack:
            await opened.store.migrate()
        async with opened.store:
            yield opened
