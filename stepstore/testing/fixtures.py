"""The pytest fixtures."""

from collections.abc import AsyncIterator, Iterator
from importlib import import_module, util

import pytest

from stepstore.testing.local import Environment, environment, running_stack

# pytest-asyncio's strict mode runs only its own fixtures. anyio's plugin runs pytest's.
_runner = import_module("pytest_asyncio") if util.find_spec("pytest_asyncio") else pytest


@pytest.fixture(scope="session")
def stepstore_stack() -> Iterator[None]:
    """Keeps the local servers running from one test to the next."""
    with running_stack():
        yield


async def _environment(stepstore_stack: None) -> AsyncIterator[Environment]:
    """A `store`, a `client` and a `task_queue` that no other test shares."""
    async with environment() as made:
        yield made


stepstore_env = _runner.fixture(_environment, name="stepstore_env")
