"""Imports what a `langgraph.json` names."""

import importlib
import importlib.util
import logging
import os
import sys
import traceback
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from langgraph_sdk import Auth
from starlette.applications import Starlette

from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError
from stepstore.server.config import AppConfig, beside, mistake
from stepstore.upstream import agent_server, require, table

logger = logging.getLogger("stepstore")


@dataclass(frozen=True)
class App:
    """An app's `langgraph.json`, with its code imported."""

    file: Path
    config: AppConfig
    graphs: dict[str, Any]
    auth: Auth | None
    own_routes: Starlette | None
    index: dict[str, Any] | None

    @classmethod
    def load(cls, path: "str | os.PathLike[str] | App") -> "App":
        """It first calls `prepare`."""
        if isinstance(path, App):
            return path
        require(table.SERVER)
        file = config_file(path)
        config = prepare(file)
        importer = _Importer(file, config)
        graphs = {
            name: importer.find(f"graphs.{name}", each.path) for name, each in config.graphs.items()
        }
        auth = config.auth and importer.find("auth.path", config.auth.path, Auth)
        if auth and not agent_server.authenticator(auth):
            raise mistake(file, "auth.path", "names an Auth with no @auth.authenticate. Add one")
        routes = config.http.app and importer.find("http.app", config.http.app, Starlette)
        index = config.store.index
        if index and ".py:" in str(index.get("embed")):
            index = index | {"embed": importer.find("store.index.embed", index["embed"])}
        return cls(file, config, graphs, auth or None, routes or None, index)

    @property
    def allowed_types(self) -> list[Any]:
        serde = self.config.checkpointer.serde
        lists = serde.allowed_json_modules, serde.allowed_msgpack_modules
        return [tuple(name) for each in lists if isinstance(each, list) for name in each]


AppOrPath = App | str | os.PathLike[str]


def config_file(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser().resolve()
    return given / "langgraph.json" if given.is_dir() else given


def prepare(file: Path) -> AppConfig:
    """Add the app's folders to `sys.path`, and set those of its variables that are not set yet."""
    config = AppConfig.read(file)
    try:
        os.environ.update(
            {k: v for k, v in config.environment(file).items() if k not in os.environ}
        )
    except (ValueError, OSError) as error:
        raise mistake(file, "env", f"has a variable that cannot be set: {error}") from None
    sys.path[:0] = [str(root) for root in _roots(file, config) if str(root) not in sys.path]
    return config


def source_folders(file: Path, config: AppConfig) -> list[Path]:
    """The app's folder, and its local dependencies. The others are packages that pip installs."""
    folders = [file.parent]
    for written in config.dependencies:
        if written.strip().startswith((".", "/")):
            if not (folder := beside(file, written)).is_dir():
                raise mistake(
                    file, "dependencies", f"names {folder}, which is no folder. Correct it"
                )
            folders.append(folder)
    return list(dict.fromkeys(folders))


class _Importer:
    def __init__(self, file: Path, config: AppConfig) -> None:
        self._file = file
        self._roots = _roots(file, config)

    def find(self, key: str, written: str, kind: type = object) -> Any:
        where, _, name = written.strip().rpartition(":")
        if where.endswith((".js", ".mjs", ".ts", ".mts")):
            raise mistake(self._file, key, "names JavaScript. Only Python is served")
        if not (where and name):
            raise mistake(self._file, key, f'is {written!r}. Write it like "./agent.py:graph"')
        module = self._module(key, where)
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            problem = f"names {name!r}, which {where} does not define. Correct the name after the :"
            raise mistake(self._file, key, problem) from None
        if not isinstance(found, kind):
            problem = f"names a {type(found).__name__}. Name the app's {kind.__name__} object"
            raise mistake(self._file, key, problem)
        return found

    def _module(self, key: str, where: str) -> ModuleType:
        try:
            if not where.endswith(".py"):
                return importlib.import_module(where)
            if not (path := beside(self._file, where)).is_file():
                raise mistake(self._file, key, f"names {path}, which does not exist. Correct it")
            return self._from_file(path)
        except ConfigurationError:
            raise
        except Exception as error:  # Importing runs the app's own code.
            if not isinstance(error, ImportError | SyntaxError):
                logger.exception("Importing %s has failed.", where)
            raise mistake(self._file, key, self._failure(where, error)) from error

    def _from_file(self, path: Path) -> ModuleType:
        """By the name that the app's own imports use, which its stored objects then bear too."""
        top = _outside_packages(path.parent)
        inside = (root for root in self._roots if top.is_relative_to(root))
        root = max(inside, key=lambda each: len(each.parts), default=top)
        if top != path.parent or root == top:
            root = top
            if str(root) not in sys.path:
                sys.path.insert(0, str(root))
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if _origin(name) == path:
            return importlib.import_module(name)
        # Another module has that name, or the path makes none.
        name = f"langgraph_app_{name.replace('.', '_')}"
        if getattr(sys.modules.get(name), "__file__", None) != str(path):
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return sys.modules[name]

    def _failure(self, where: str, error: Exception) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f" (line {frame.lineno} of {frame.filename})"
            for frame in frames
            if any(map(Path(frame.filename).is_relative_to, self._roots))
            and "site-packages" not in frame.filename
        ]
        fix = (
            "Install the app's dependencies here" if isinstance(error, ImportError) else "Fix that"
        )
        problem = f"{type(error).__name__}: {first_line(error)}{''.join(own[-1:])}"
        return f"names {where}, whose import failed with {problem}. {fix}"


def _roots(file: Path, config: AppConfig) -> list[Path]:
    """The folders from which the app's code imports, as it would once pip had installed it."""
    folders = source_folders(file, config)
    folders += [each / "src" for each in folders if (each / "src").is_dir()]
    return list(dict.fromkeys([file.parent, *map(_outside_packages, folders)]))


def _outside_packages(folder: Path) -> Path:
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _origin(name: str) -> Path | None:
    """The file that a name would import. Finding it imports the packages around it."""
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top) if top and top != "__main__" else None
    if spec and top != name:
        if spec.submodule_search_locations is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
