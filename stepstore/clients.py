"""The Temporal clients that have a store's plugin."""

import asyncio
import logging
from contextlib import suppress
from functools import cached_property

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import ServiceClient

from stepstore._util.pace import Pace
from stepstore._util.temporal import FindNamespace, Namespace, connect
from stepstore.database import Database
from stepstore.errors import StepstoreError
from stepstore.sessions import identity
from stepstore.sessions.namespaces import Namespaces

logger = logging.getLogger("stepstore")


class Clients:
    def __init__(self, database: Database, namespaces: Namespaces, rate: float) -> None:
        self._pace = Pace(rate)
        self._database = database
        self._namespaces = namespaces
        self._by_namespace: dict[str, ServiceClient] = {}
        self._introductions: set[asyncio.Task[None]] = set()

    @property
    def default_namespace(self) -> str:
        return next(iter(self._by_namespace), None) or self._configured_namespace

    @cached_property
    def _configured_namespace(self) -> str:
        return ClientConfig.load_client_connect_config().get("namespace") or "default"

    def add(self, namespace: Namespace) -> None:
        self._by_namespace.setdefault(namespace.name, namespace.client)
        with suppress(RuntimeError):  # A client can be built outside any event loop.
            task = asyncio.get_running_loop().create_task(self._introduce(namespace))
            self._introductions.add(task)
            task.add_done_callback(self._introductions.discard)

    def finder(self, client: Client | None) -> FindNamespace:
        """Finds namespaces through `client`, or else through these clients, or a new one.

        They are for jobs, whose calls all keep to one rate.
        """
        connected = client.service_client if client else None

        async def find(name: str) -> Namespace:
            nonlocal connected
            await self.introduced()
            service = connected if client else self._by_namespace.get(name)
            if not service:
                connected = connected or next(iter(self._by_namespace.values()), None)
                service = connected = connected or (await connect()).service_client
            return Namespace(service, name, self._pace)

        return find

    async def introduced(self) -> None:
        if pending := [task for task in self._introductions if not task.done()]:
            await asyncio.wait(pending, timeout=5)

    def close(self) -> None:
        for task in self._introductions:
            task.cancel()

    async def _introduce(self, namespace: Namespace) -> None:
        """Note which namespace a client's name stands for. A write then binds the store to it."""

        async def record() -> None:
            visited = await identity.note_visit(self._database, namespace)
            await self._namespaces.add_identity(namespace.name, visited)

        try:
            await self._database.with_retries(record)
        except StepstoreError as error:
            logger.warning("%s", error)
