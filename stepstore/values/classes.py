"""Finds a class by its stored name, among those that are already imported."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from stepstore._util.text import printable
from stepstore.errors import UnlistedTypeError

Name = tuple[str, str]

# A script has these names in Temporal's sandbox and in a child of multiprocessing.
_MAIN = ("__temporal_main__", "__main__", "__mp_main__")
# Inside the sandbox, `sys.modules` lacks the modules that only the worker has imported.
_WORKER_MODULES = sys.modules
_QUALNAME, _MODULE = type.__dict__["__qualname__"], type.__dict__["__module__"]


def module_name(name: str) -> str:
    return "__main__" if name in _MAIN else name


def name_of(cls: type) -> Name:
    return module_name(cls.__module__), cls.__qualname__


def find_class(module: str, name: str) -> type:
    """Imports nothing, and runs no module's or class's `__getattr__`."""
    for modules in (sys.modules, _WORKER_MODULES):
        for alias in _MAIN if module == "__main__" else (module,):
            found: Any = modules.get(alias)
            for part in name.split("."):
                found = inspect.getattr_static(found, part, None)
            if issubclass(type(found), type) and (alias in modules):
                return found  # type: ignore[no-any-return]
    # A function may have defined it. LangGraph's format has only the last part of such a name.
    live = {_QUALNAME.__get__(cls): cls for cls in _live_classes(module)}
    alike = [cls for qualname, cls in live.items() if qualname.endswith(f".{name}")]
    if name in live or len(alike) == 1:
        return live.get(name) or alike[0]
    if "[" in name:  # Pydantic makes `Box[int]` only when some code asks for it.
        return find_class(module, name.partition("[")[0])
    problem = "is the name of several classes" if alike else "this process has not imported"
    raise UnlistedTypeError(
        f"A stored value is of the type {printable(f'{module}.{name}')}, which {problem}. "
        "Import or define the class before reading, or list it in `allowed_types`."
    )


def _live_classes(module: str) -> Iterator[type]:
    """Of the classes that one statement has defined, the newest comes last."""
    classes: list[type] = [object]
    seen = set()
    for base in classes:
        children: list[type] = type.__subclasses__(base)
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                classes.append(cls)
                home = _MODULE.__get__(cls) if "__module__" in vars(cls) else None
                if type(home) is str and module_name(home) == module:
                    yield cls
