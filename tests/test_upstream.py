"""The private names that stepstore uses."""

import ast
import pkgutil
import re
import subprocess
import sys
import uuid
from importlib import import_module, metadata
from pathlib import Path

import pytest
from langgraph.graph.message import add_messages

from stepstore import WorkflowSaver, upstream
from stepstore.errors import ConfigurationError
from tests.retention.support import talk
from tests.support.agents import chat, chat_graph, run_agent, serving
from tests.support.commands import ROOT

MODULES = [
    import_module(f"stepstore.upstream.{m.name}") for m in pkgutil.iter_modules(upstream.__path__)
]
LISTED = sorted(
    {name for m in MODULES for names in getattr(m, "PRIVATE_NAMES", {}).values() for name in names}
)
UPSTREAM_PATH = r"(langgraph|langchain_core|temporalio)\.[\w.:()]+"


def move(monkeypatch, name):
    module, _, path = name.partition("().")[0].partition(":")
    owner, _, attribute = path.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}") if owner else import_module(module)
    monkeypatch.delattr(holder, attribute)


@pytest.mark.parametrize("name", LISTED)
def test_each_name_exists_and_is_checked(monkeypatch, name):
    upstream.require([name])
    move(monkeypatch, name)
    with pytest.raises(ConfigurationError, match=re.escape(name)) as error:
        upstream.require([name])
    assert "'langgraph>=1.3.6,<1.4'" in str(error.value)


async def test_a_moved_name_stops_only_the_feature_that_needs_it(store, client, monkeypatch):
    move(monkeypatch, "langgraph.pregel._messages:uuid4")
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        WorkflowSaver()
    await talk(store, "thread")
    move(monkeypatch, "langgraph.pregel.main:_store_or_fork_delta_writes")
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        store.checkpointer()
    assert len((await run_agent(client, chat_graph(), chat(2, 3_000_000)))["messages"]) == 2


OFFLOAD_ONLY = """
import asyncio, sys
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from stepstore import Stepstore

@workflow.defn
class Echo:
    @workflow.run
    async def run(self, text: str) -> str:
        return text

async def main(url, address, namespace):
    async with Stepstore(url) as store:
        client = await Client.connect(address, namespace=namespace, plugins=[store.plugin()])
        runner = UnsandboxedWorkflowRunner()
        async with Worker(client, task_queue="q", workflows=[Echo], workflow_runner=runner):
            print(len(await client.execute_workflow(Echo.run, "x" * 3_000_000, id="w", task_queue="q")))
    print([name for name in sys.modules if name.startswith(("langgraph", "langchain"))])

asyncio.run(main(*sys.argv[1:]))
"""


def test_a_worker_that_only_offloads_imports_no_langgraph(database_url, stack, namespace):
    command = [sys.executable, "-c", OFFLOAD_ONLY, database_url, stack.temporal_address, namespace]
    assert subprocess.check_output(command, text=True, cwd=ROOT).split() == ["3000000", "[]"]


def private_names_in(source):
    """Those that a module takes from other code: by import, as an attribute, or by a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            words = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("stepstore"):
            words = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            words = [word for alias in node.names for word in alias.name.split(".")]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            words = [getattr(node.args[1], "value", "")]
        elif isinstance(node, ast.Constant) and re.fullmatch(UPSTREAM_PATH, str(node.value)):
            words = re.split("[.:()]", node.value)
        else:
            continue
        yield from (word for word in words if re.fullmatch("_[a-zA-Z].*[^_]", str(word)))


def defined_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "clone"):
            yield node.attr


def unlisted(sources):
    ours = {name for path, text in sources.items() for name in defined_in(text)}
    listed = {word for name in LISTED for word in re.split("[.:()]", name)}
    found = set()
    for path, text in sources.items():
        inside = "upstream" in path.parts
        found |= {
            (path.name, n)
            for n in private_names_in(text)
            if n not in (listed if inside else ()) and n not in ours
        }
        if not inside:
            found |= {(path.name, key) for key in re.findall(r'"(__pregel_\w+)"', text)}
    return found


def test_every_private_name_is_listed_and_kept_in_upstream():
    sources = {path: path.read_text() for path in (ROOT / "stepstore").rglob("*.py")}
    assert unlisted(sources) == set()
    stray = "from langgraph._internal import x\nloop._put_pending\nconfig['x'] = \"__pregel_send\""
    assert len(unlisted({Path("graphs/stray.py"): stray})) == 3
    assert unlisted({Path("upstream/new.py"): "getattr(loop, '_put_pending')"})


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
