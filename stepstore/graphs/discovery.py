"""Finds the tasks and graphs that workflow code may call, so that a worker can register them."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langgraph.pregel import Pregel

from stepstore.upstream import pregel

_MOST_ITEMS = 1000
_MOST_OBJECTS = 100_000
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_WRAPPERS = ("langgraph", "langchain_core")


def callees_of(code: Any) -> Iterator[Any]:
    """Each task and graph that `code` refers to, itself or through the application's own code."""
    found, seen = [code], {id(code)}
    own_packages: set[str] = set()
    for value in islice(found, _MOST_OBJECTS):
        if issubclass(type(value), pregel.TaskFunction | Pregel):
            yield value
            continue
        if type(value) is FunctionType and not own_packages:
            # The application itself may be installed among the libraries.
            own_packages.add(_package(value.__module__))
        for other in _references(value, own_packages):
            if id(other) not in seen and type(other) not in (str, bytes, int, float):
                seen.add(id(other))
                found.append(other)


def _references(value: Any, own_packages: set[str]) -> Iterable[Any]:
    """Reads no attribute of a library's object, since that could run its code."""

    def is_own(module: str | None) -> bool:
        return _package(module) in own_packages or not _is_library(module)

    cls = type(value)
    if cls is FunctionType:
        return _of_function(value, with_globals=is_own(value.__globals__.get("__name__")))
    if cls is MethodType:
        return value.__func__, value.__self__
    if issubclass(cls, partial):
        return *value.args, value.func, *value.keywords.values()
    if cls in (staticmethod, classmethod):
        return [value.__func__]
    if issubclass(cls, dict):
        return islice(dict.values(value), _MOST_ITEMS)
    if cls in (list, tuple, set, frozenset):
        return islice(value, _MOST_ITEMS)
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__] if is_own(value.__module__) else ()
    if cls is not ModuleType and (is_own(cls.__module__) or _package(cls.__module__) in _WRAPPERS):
        with suppress(AttributeError):
            return *object.__getattribute__(value, "__dict__").values(), cls
    return ()


def _of_function(function: Any, with_globals: bool) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The name is not bound yet.
            found.append(cell.cell_contents)
    if not with_globals:
        return found
    codes, names = [function.__code__], {}
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        names.update(dict.fromkeys(code.co_names))
    # A name may be a global, a module that the function imports, or an attribute of a module.
    spaces: list[Mapping[str, Any]] = [function.__globals__, sys.modules]
    spaces += [vars(each) for each in found if type(each) is ModuleType]
    for space in spaces:
        for value in [space[name] for name in names if name in space]:
            if type(value) is not ModuleType:
                found.append(value)
            elif not any(vars(value) is other for other in spaces):
                spaces.append(vars(value))
    return found


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


@lru_cache(4096)
def _is_library(module: str | None) -> bool:
    if _package(module) in sys.stdlib_module_names:
        return True
    return str(getattr(sys.modules.get(str(module)), "__file__", None)).startswith(_LIBRARIES)
