"""Refuses operations that cannot be stored or answered, before any of their batch is run."""

from collections.abc import Mapping
from typing import Any

from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    Op,
    PutOp,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from stepstore._util.text import sql_safe
from stepstore.errors import ConfigurationError, InvalidItemError

_MOST_LABELS = 100  # Each takes 16 bytes of an index entry, which Postgres limits to 2,704.
_LARGEST_COUNT = 2**31 - 1
_LONGEST_TTL = 1000 * 365 * 24 * 60
_TTL_RULE = "is a number of minutes from 0 to 1,000 years, or None"


def checked_op(op: Op) -> Op:
    """The same operation, with its namespace as a tuple."""
    validate_op_namespace(op)
    if isinstance(op, GetOp):
        return op._replace(namespace=_labels(op.namespace))
    if isinstance(op, PutOp):
        if op.value is not None:
            _check_put(op)
        return op._replace(namespace=_labels(op.namespace))
    if isinstance(op, SearchOp):
        _check_counts(limit=op.limit, offset=op.offset)
        return op._replace(namespace_prefix=_labels(op.namespace_prefix))
    if not isinstance(op, ListNamespacesOp):
        raise InvalidItemError(f"Unknown operation type: {type(op).__name__}.")
    _check_counts(limit=op.limit, offset=op.offset, max_depth=op.max_depth or 0)
    for condition in op.match_conditions or ():
        _labels(condition.path)
        if condition.match_type not in ("prefix", "suffix"):
            raise InvalidItemError(f"Unsupported match type: {condition.match_type!r}.")
    return op


def check_ttl_config(config: Mapping[str, Any]) -> None:
    if unknown := config.keys() - TTLConfig.__annotations__.keys():
        known = ", ".join(TTLConfig.__annotations__)
        raise ConfigurationError(f"`ttl` has no key {min(unknown)!r}. Its keys are {known}.")
    if not _is_ttl(config.get("default_ttl")):
        raise ConfigurationError(f"`default_ttl` {_TTL_RULE}.")


def _labels(path: Any) -> tuple[str, ...]:
    if isinstance(path, str):  # ("users") is an easy slip for ("users",).
        raise InvalidNamespaceError(f"A namespace is a tuple of labels, such as ({path[:50]!r},).")
    if len(path) > _MOST_LABELS:
        raise InvalidNamespaceError(f"A namespace has at most {_MOST_LABELS} labels.")
    if any(sql_safe(label) != label for label in path):
        raise InvalidNamespaceError("A namespace's label cannot contain a lone surrogate.")
    return tuple(path)


def _check_put(op: PutOp) -> None:
    if not op.namespace:
        raise InvalidNamespaceError("Namespace cannot be empty.")
    if sql_safe(op.key) != op.key:
        raise InvalidItemError("An item's key cannot contain NUL or a lone surrogate.")
    if not _is_ttl(op.ttl):
        raise InvalidItemError(f"An item's `ttl` {_TTL_RULE}.")


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int) and 0 <= count <= _LARGEST_COUNT):
            raise InvalidItemError(f"`{name}` is a whole number from 0 to {_LARGEST_COUNT:,}.")


def _is_ttl(minutes: Any) -> bool:
    return minutes is None or (isinstance(minutes, int | float) and 0 <= minutes <= _LONGEST_TTL)
