"""The private names that stepstore leans on."""

import pkgutil
import re
import uuid
from importlib import import_module, metadata

import pytest
from langgraph.graph.message import add_messages

from stepstore import upstream
from stepstore.errors import ConfigurationError
from tests.support.agents import chat_graph, serving


def move(monkeypatch, name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}") if owner else import_module(module)
    monkeypatch.delattr(holder, attribute)


@pytest.mark.parametrize("name", upstream.PRIVATE_NAMES)
def test_each_name_exists_and_is_checked(monkeypatch, name):
    upstream.require()
    move(monkeypatch, name)
    with pytest.raises(ConfigurationError, match=re.escape(name)) as error:
        upstream.require()
    assert "'langgraph>=1.3.6,<1.4'" in str(error.value)


async def test_a_moved_name_fails_at_start_up(store, client, monkeypatch):
    move(monkeypatch, "langgraph.pregel._checkpoint:uuid6")
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        store.checkpointer()
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        async with serving(client, chat_graph()):
            pass


def test_the_supported_versions_are_those_that_the_package_requires():
    required = {}
    for line in metadata.requires("stepstore"):
        name, _, versions = re.match(r"([\w-]+)(\[.*\])?([^;]*)", line).groups()
        required[name] = set(versions.split(","))
    for package, versions in upstream.SUPPORTED.items():
        assert required[package] == set(versions.split(","))


async def test_ids_stay_random_outside_workflows(client):
    async with serving(client, chat_graph()):
        ids = {add_messages([], ["hello"])[0].id for _ in range(3)}
    assert [uuid.UUID(each).version for each in ids] == [4, 4, 4]
