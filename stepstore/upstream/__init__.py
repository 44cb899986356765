"""Every use of a private name of Temporal's SDK, its LangGraph plugin, LangGraph or LangChain.

Each module lists its names by the feature that needs them. A feature checks its own when it is
first used, so a release that moves one stops that feature alone, and never in mid-run.
"""

from collections.abc import Iterable
from importlib import metadata
from inspect import isfunction, unwrap
from operator import attrgetter
from typing import Any

from stepstore.errors import ConfigurationError

SUPPORTED = {
    "temporalio": ">=1.38,<2",
    "temporalio-langgraph": ">=0.1,<0.2",
    "langgraph": ">=1.3.6,<1.4",
}


def installed_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {package: version(package) for package in SUPPORTED}


def require(names: Iterable[str]) -> None:
    """Each name is `module:attribute`, or `module:Class().attribute` for an instance's."""
    for name in names:
        if not _exists(name):
            supported = " ".join(f"'{package}{wanted}'" for package, wanted in SUPPORTED.items())
            raise ConfigurationError(
                f"stepstore needs {name}, which the installed releases do not have. "
                f"Install the supported ones: pip install {supported}"
            )


def module(name: str) -> Any:
    """Unlike `import_module`, this heeds a workflow sandbox's passing through of imports."""
    return __import__(name, fromlist=["__name__"])


def _exists(name: str) -> bool:
    home, _, path = name.partition(":")
    path, _, of_instance = path.partition("().")
    try:
        found = attrgetter(path)(module(home))
    except (ImportError, AttributeError):
        return False
    # An instance's attribute shows only in the methods that use it.
    codes = (
        (unwrap(each).__code__ for each in vars(found).values() if isfunction(each))
        if of_instance
        else ()
    )
    return not of_instance or any(of_instance in code.co_names for code in codes)
