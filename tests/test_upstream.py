"""The private names that stepstore uses."""

import ast
import asyncio
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tomllib
import uuid
from pathlib import Path

import pytest
from langgraph._internal import _constants
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.pregel import _loop
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from stepstore import WorkflowSaver, upstream
from stepstore.errors import ConfigurationError
from stepstore.upstream import channels, keys, table
from tests.retention.support import talk
from tests.support.agents import chat, chat_graph, run_agent, serving
from tests.support.commands import ROOT

LISTED = [(each, name) for each in table.FEATURES for name in (*each.patches, *each.names)]
PATCHED = {name.partition("(")[0] for each in table.FEATURES for name in each.patches}
SOURCES = {path: path.read_text() for path in (ROOT / "stepstore").rglob("*.py")}
UPSTREAM_PATH = r"(langgraph|langchain_core|temporalio)\.[\w.:()]+"


@pytest.fixture(autouse=True)
def forget_checks():
    upstream.require.cache_clear()


def place_of(name):
    module, _, path = name.partition("(")[0].partition(":")
    owner, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), attribute


def assert_refused(name):
    with pytest.raises(ConfigurationError, match=re.escape(name)) as error:
        upstream.require(table.Feature("", "", names=[name]))
    assert "'langgraph>=1.3.6,<1.4'" in str(error.value)


def test_each_name_exists_and_is_checked():
    for feature, name in LISTED:
        upstream.require(feature)
        owner, attribute = place_of(name)
        holder = next(c for c in getattr(owner, "__mro__", [owner]) if attribute in vars(c))
        with pytest.MonkeyPatch.context() as patch:
            if holder is not owner or attribute not in vars(getattr(owner, "__base__", object)):
                patch.delattr(holder, attribute)
            else:  # Deleting an override would only uncover the base class's method.
                patch.setattr(owner, attribute, None)
            assert_refused(name)


@pytest.mark.parametrize(
    ("changed", "fits"),
    [
        (lambda self, task_id, writes, *, cached=False, extra=None: None, True),
        (lambda self, writes, task_id, *, cached=False: None, False),
        (lambda self, task_id, path, writes, *, cached=False: None, False),
        (lambda self, task_id, writes: None, False),
        (lambda self, task_id, writes, *, cached=False, extra: None, False),
    ],
)
def test_a_function_is_checked_by_its_parameters(monkeypatch, changed, fits):
    (name,) = (name for name in table.SAVERS.names if ".put_writes(" in name)
    monkeypatch.setattr(_loop.PregelLoop, "put_writes", changed)
    upstream.require(table.SAVERS) if fits else assert_refused(name)


def test_every_listed_function_declares_its_parameters():
    bare = [name for _, name in LISTED if "(" not in name]
    assert [name for name in bare if inspect.isroutine(pkgutil.resolve_name(name))] == []


def test_our_spellings_are_langgraphs():
    for name, key in vars(keys).items():
        if name.isupper() and name != "PREFIX" and "stepstore" not in key:
            assert key == getattr(_constants, f"CONFIG_KEY_{name}")
    for name in ("ERROR", "INTERRUPT", "RESUME", "RETURN", "NO_WRITES", "PREVIOUS", "NULL_TASK_ID"):
        assert getattr(channels, name) == getattr(_constants, name)
    assert channels.SENDS == _constants.TASKS


async def test_a_moved_name_stops_only_the_feature_that_needs_it(store, client, monkeypatch):
    monkeypatch.delattr("langgraph.pregel._messages.uuid4")
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        WorkflowSaver()
    await talk(store, "thread")
    monkeypatch.delattr("langgraph.pregel.main._store_or_fork_delta_writes")
    upstream.require.cache_clear()
    with pytest.raises(ConfigurationError, match="Install the supported ones"):
        store.checkpointer()
    assert len((await run_agent(client, chat_graph(), chat(2, 3_000_000)))["messages"]) == 2


WHAT_CHANGES = """
import importlib, json, sys, types
import stepstore.graphs.plugin
from stepstore.checkpoints.run_checkpoints import prepare_langgraph
from stepstore.upstream import model_clients, plugin_hooks, table

def attributes():
    found = {}
    for home, module in list(sys.modules.items()):
        if home.startswith(("lang", "temporalio", "openai", "anthropic", "botocore", "aiobotocore")):
            for name, value in list(vars(module).items()):
                found[f"{home}:{name}"] = value
                if type(value).__name__.endswith(("type", "Meta")) and value.__module__ == home:
                    found |= {f"{home}:{name}.{key}": each for key, each in vars(value).items()}
    return found

for feature in table.FEATURES:
    for name in feature.patches:
        importlib.import_module(name.partition(":")[0])
before = attributes()
prepare_langgraph()
plugin_hooks.speed_up_cache_keys()
model_clients.watch(lambda: None, print, print, patch_clients=True)
after = attributes()
print(json.dumps([name for name in before if after.get(name, before[name]) is not before[name]]))
"""


def test_just_the_declared_attributes_are_patched():
    changed = subprocess.check_output([sys.executable, "-c", WHAT_CHANGES], cwd=ROOT)
    assert set(json.loads(changed)) == PATCHED


def test_the_users_page_shows_the_table():
    page = (ROOT / "docs/reference/patches.md").read_text()
    sections = []
    for feature in filter(lambda each: each.patches, table.FEATURES):
        by_reason = {}
        for name, reason in feature.patches.items():
            by_reason.setdefault(reason, []).append(f"`{name.partition('(')[0].replace(':', '.')}`")
        rows = "".join(f"| {', '.join(names)} | {why} |\n" for why, names in by_reason.items())
        sections.append(
            f"### {feature.title}\n\n{feature.when}\n\n| Patched | Why |\n|---|---|\n{rows}"
        )
    assert page[page.index("### ") :] == "\n".join(sections)
    assert f" {len(PATCHED)} attributes" in page
    bounds = dict(re.findall(r"^\| `([\w-]+)` \| `(>=[^`]+)` \|", page, re.MULTILINE))
    assert bounds == table.SUPPORTED | table.OPTIONAL


async def test_a_graph_with_another_saver_gets_langgraphs_own_loop(store):
    loops = []

    def note_the_loop(state):
        frames = (each.frame.f_locals.get("loop") for each in inspect.stack(0))
        loops.append(next(type(each) for each in frames if isinstance(each, _loop.PregelLoop)))

    builder = StateGraph(MessagesState).add_node(note_the_loop).add_edge(START, "note_the_loop")
    for saver in (store.checkpointer(), InMemorySaver(), None):
        invoke = builder.compile(saver).invoke
        await asyncio.to_thread(invoke, {"messages": []}, {"configurable": {"thread_id": "t"}})
    assert [each is _loop.SyncPregelLoop for each in loops] == [False, True, True]


async def test_no_key_of_ours_shows_in_a_stream_or_a_state(store):
    def one_node(node):
        return StateGraph(MessagesState).add_node("node", node).add_edge(START, "node")

    app = one_node(one_node(lambda _: {"messages": ["hi"]}).compile()).compile(store.checkpointer())
    config = {"configurable": {"thread_id": "t"}}
    modes = ["checkpoints", "debug", "messages", "tasks"]
    seen = [
        c async for c in app.astream({"messages": []}, config, stream_mode=modes, subgraphs=True)
    ]
    seen += [each async for each in app.astream_events({"messages": []}, config)]
    seen += [each async for each in app.checkpointer.alist(config)]
    seen += [each async for each in app.aget_state_history(config)]
    assert "'checkpoint_map'" in repr(seen)
    assert "stepstore_" not in repr(seen)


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
    listed = {word for _, name in LISTED for word in re.split("[.:()]", name)}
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
    assert unlisted(SOURCES) == set()
    stray = "from langgraph._internal import x\nloop._put_pending\nconfig['x'] = \"__pregel_send\""
    assert len(unlisted({Path("graphs/stray.py"): stray})) == 3
    assert unlisted({Path("upstream/new.py"): "getattr(loop, '_put_pending')"})


def test_only_upstream_touches_a_pregel_loop():
    # A loop is got from its module, by subclassing one of ours, or as a LoopView's `_pregel`.
    ways = r"PregelLoop|\b(Sync|Async)Loop\b|\b_pregel\b|\bTaskCalls\)"
    touching = {path for path, text in SOURCES.items() if re.search(ways, text)}
    assert {path.parent.name for path in touching} == {"upstream"}


def test_the_supported_versions_are_those_that_the_package_requires():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name][0] for name in table.OPTIONAL]
    required = {
        each.name: each.specifier for each in map(Requirement, project["dependencies"] + extras)
    }
    for package, versions in (table.SUPPORTED | table.OPTIONAL).items():
        assert required[package] == SpecifierSet(versions)


async def test_ids_stay_random_outside_workflows(client):
    async with serving(client, chat_graph()):
        ids = {add_messages([], ["hello"])[0].id for _ in range(3)}
    assert [uuid.UUID(each).version for each in ids] == [4, 4, 4]
