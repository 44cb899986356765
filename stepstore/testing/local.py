"""Makes a database and a namespace on the local servers, and removes them again."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.worker import Worker

    from stepstore.graphs.client.remote import RemoteGraph
    from stepstore.local import LocalStack
    from stepstore.store import Stepstore


@dataclass(frozen=True)
class Environment:
    """What one test has. It unpacks as `store, client`."""

    store: "Stepstore"
    """An open store with an empty database."""
    client: "Client"
    """A client with the store's plugin, in a new namespace."""
    database_url: str
    task_queue: str = "test"

    def __iter__(self) -> Iterator[Any]:
        return iter((self.store, self.client))

    def worker(
        self,
        graphs: Mapping[str, Any],
        *,
        activity_per: Literal["node", "run"] = "node",
        **options: Any,
    ) -> "Worker":
        """A worker for some `graphs`. The `options`, such as `workflows`, are the Worker's."""
        from temporalio.worker import Worker

        plugins = [
            self.store.graphs(graphs, activity_per=activity_per),
            *options.pop("plugins", ()),
        ]
        return Worker(self.client, task_queue=self.task_queue, plugins=plugins, **options)

    def remote(self, name: str) -> "RemoteGraph":
        """The graph of that `name` on this environment's workers."""
        return self.store.remote(name, self.client, task_queue=self.task_queue)


@contextmanager
def running_stack() -> Iterator["LocalStack"]:
    try:
        from stepstore.local import LocalStack
    except ImportError as error:
        raise ConfigurationError(
            "stepstore.testing needs the local servers: pip install 'stepstore[local]'"
        ) from error
    with LocalStack() as stack:
        stack.start_postgres()
        stack.start_temporal()
        yield stack


@asynccontextmanager
async def environment(**settings: Any) -> AsyncIterator[Environment]:
    """A store and a client that last for this block. The `settings` are those of `Stepstore`."""
    import asyncpg
    from temporalio.client import Client

    from stepstore.store import Stepstore

    name = f"test_{uuid4().hex}"
    async with AsyncExitStack() as cleanup:
        stack = await asyncio.to_thread(cleanup.enter_context, running_stack())
        admin = await asyncpg.connect(stack.database_url)
        cleanup.push_async_callback(admin.close)
        await admin.execute(f"CREATE DATABASE {name}")
        cleanup.push_async_callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        await cleanup.enter_async_context(_namespace(stack.temporal_address, name))
        url = f"{stack.database_url.rpartition('/')[0]}/{name}"
        store = Stepstore(url, **settings)
        await store.migrate()
        await cleanup.enter_async_context(store)
        plugins = [store.plugin()]
        client = await Client.connect(stack.temporal_address, namespace=name, plugins=plugins)
        yield Environment(store, client, url)


@asynccontextmanager
async def _namespace(address: str, name: str) -> AsyncIterator[None]:
    from temporalio.api.operatorservice.v1 import DeleteNamespaceRequest
    from temporalio.client import Client
    from temporalio.service import RPCError

    from stepstore._util.temporal import add_namespace

    client = await Client.connect(address, namespace=name)
    try:
        await add_namespace(client)
        yield
    finally:
        with suppress(RPCError):
            await client.operator_service.delete_namespace(DeleteNamespaceRequest(namespace=name))
