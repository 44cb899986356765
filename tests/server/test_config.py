"""Reading a `langgraph.json` and its `.env`, and importing what they name."""

import json
import os
import sys

import pytest

from stepstore.errors import ConfigurationError
from stepstore.server.loading import App

GRAPHS = {"graphs": {"agent": "./agent_here.py:graph"}}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    before = set(sys.modules)
    (tmp_path / "agent_here.py").write_text("def graph(): ...")

    def write_and_load(config, files=(), encoding="utf-8", newline="\n"):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        for name, content in {"langgraph.json": text, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(
                content, "utf-8" if name.endswith(".py") else encoding, newline=newline
            )
        return App.load(tmp_path)

    yield write_and_load
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_that_were_saved_on_windows_read_the_same(load, encoding):
    os.environ["ALREADY"] = "from the shell"
    config = {
        "dependencies": [".\\"],
        "graphs": {"é": ".\\src\\pack\\graph.py:graph"},
        "env": ".\\.env",
    }
    files = {
        ".env": 'FIRST=café\n# note\nexport TWO_ROWS="a\nb"\nALREADY=from the file\n',
        "src/pack/__init__.py": "",
        "src/pack/other.py": "",
        "src/pack/graph.py": "import os, pack.other\nfrom . import other\n"
        "SEEN = os.environ['FIRST']\ndef graph(): return SEEN",
    }
    graph = load(config, files, encoding, "\r\n").graphs["é"]
    assert (graph(), graph.__module__) == ("café", "pack.graph")
    assert (os.environ["TWO_ROWS"], os.environ["ALREADY"]) == ("a\nb", "from the shell")


def test_a_file_is_imported_also_if_its_name_is_taken_or_is_none(load):
    paths = ["json.py", "my-agents/v1.2/graph.py", "src/loose/graph.py"]
    graphs = {path: f"./{path}:graph" for path in paths} | {"module": "agent_here:graph"}
    app = load(
        {"graphs": graphs, "env": "missing.env"},
        {path: f"def graph(): return {path!r}" for path in paths},
    )
    assert [app.graphs[path]() for path in paths] == paths
    assert app.graphs["src/loose/graph.py"].__module__ == "loose.graph"


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ('{"graphs": {},}', "is not JSON at line 1, column 1"),
        ("[]", "must be an object"),
        ({}, "`graphs` must name at least one graph"),
        (GRAPHS | {"auht": {"path": "a.py:auth"}}, "unknown key `auht`. Write `auth`"),
        (GRAPHS | {"auth": {}}, "`auth.path` is missing"),
        (GRAPHS | {"auth": {"path": "./agent_here.py:graph"}}, "`auth.path` names a function"),
        (GRAPHS | {"env": ["A"]}, "`env` must be the name of a file"),
        (GRAPHS | {"http": {"cors": {"allow_origins": "*"}}}, "`http.cors.allow_origins` is wrong"),
        (GRAPHS | {"dependencies": ["./gone"]}, "`dependencies` names .*gone, which is no folder"),
        (GRAPHS | {"encryption": {"path": "a.py:b"}}, "`encryption`.*STEPSTORE_DATA_CONVERTER"),
        (GRAPHS | {"checkpointer": {"ttl": {"default_ttl": 1}}}, "`checkpointer` has `ttl`.*prune"),
        ({"graphs": {"a": "./agent_here.py"}}, '`graphs.a` is .* like "./agent.py:graph"'),
        ({"graphs": {"a": "./gone.py:graph"}}, "`graphs.a` names .*gone.py, which does not exist"),
        ({"graphs": {"a": "./agent_here.py:grpah"}}, "`graphs.a` names 'grpah'"),
        ({"graphs": {"a": "./agent.ts:graph"}}, "Only Python"),
        ({"graphs": {"a": "./broken.py:graph"}}, r"No module named 'absent' \(line 2 of .*Install"),
    ],
)
def test_a_mistake_is_named_with_its_file_its_key_and_the_fix(load, tmp_path, config, told):
    with pytest.raises(ConfigurationError, match=told) as raised:
        load(config, {"broken.py": "\nimport absent"})
    assert str(raised.value).startswith(str(tmp_path / "langgraph.json"))
