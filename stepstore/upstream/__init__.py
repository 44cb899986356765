"""Every use of a private name of Temporal's SDK, LangGraph, LangChain or a model's SDK.

`table.py` declares them by feature. A feature checks its own names when it is first used, so a
release that changes one stops that feature alone, and never in mid-run.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache, update_wrapper
from operator import attrgetter
from typing import Any

from stepstore.errors import ConfigurationError
from stepstore.upstream.table import SUPPORTED, Feature

_patched: set[Feature] = set()
_lock = threading.Lock()


@cache
def require(feature: Feature) -> None:
    """Raises ConfigurationError unless each of its names exists, with the declared parameters."""
    for needed in feature.needs:
        require(needed)
    for name in (*feature.patches, *feature.names):
        if not _fits(name):
            wanted = " ".join(f"'{package}{versions}'" for package, versions in SUPPORTED.items())
            raise ConfigurationError(
                f"stepstore needs {name}, which the installed releases do not have. "
                f"Install the supported ones: pip install {wanted}"
            )


def patch(feature: Feature, replacement: Callable[[str, Any], Any]) -> None:
    """Make a feature's patches, once. `replacement` gets each attribute's name and its value."""
    require(feature)
    with _lock:
        if feature in _patched:
            return
        for name in feature.patches:
            home, _, path = name.partition("(")[0].partition(":")
            class_name, _, attribute = path.rpartition(".")
            owner = getattr(module(home), class_name) if class_name else module(home)
            original = getattr(owner, attribute)
            new = replacement(attribute, original)
            if inspect.isfunction(new):
                update_wrapper(new, original, updated=())
            setattr(owner, attribute, new)
        _patched.add(feature)


def module(name: str) -> Any:
    """Unlike `import_module`, this heeds a workflow sandbox's passing through of imports."""
    return __import__(name, fromlist=["__name__"])


def _fits(name: str) -> bool:
    home, _, rest = name.partition(":")
    path, _, rest = rest.partition("(")
    parameters, closing, of_instance = rest.partition(")")
    try:
        found = attrgetter(path)(module(home))
    except (ImportError, AttributeError):
        return False
    if of_instance:  # Such an attribute shows only in the methods that use it.
        methods = (
            inspect.unwrap(each) for each in vars(found).values() if inspect.isfunction(each)
        )
        return any(of_instance[1:] in method.__code__.co_names for method in methods)
    return not closing or _takes(found, parameters)


def _takes(function: Any, parameters: str) -> bool:
    """Whether it can be called with just these, and has the positional ones in these places."""
    positional, _, keywords = (part.split() for part in parameters.replace(",", "").partition("*"))
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*positional, **{name: name for name in keywords})
    except TypeError:
        return False
    return all(name == given for name, given in bound.arguments.items())
