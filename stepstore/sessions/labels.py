"""Labels say whose a session is. They are short, plain text, also under a codec."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Literal

from stepstore._util.text import printable, sql_safe
from stepstore.errors import ConfigurationError
from stepstore.upstream.langgraph import context_in

Labels = dict[str, str]
LabelSource = Literal["default", "named", "set"]
"""A config's usual key, a key that the user named, or a call of `store.label`."""

DEFAULT_KEYS = ("user_id", "tenant_id")
"""These say whose a session is. Their first values stand, and later ones are its participants."""
LONGEST = 256
_RULE = f"text of 1 to {LONGEST} characters, a number, a boolean or an id such as a UUID"
_ID = re.compile(r"[\w-]+")
"""How a UUID, a ULID or an ObjectId prints, and no record, secret or container does."""


class LabelKeys:
    """The keys of a config or a context that become labels."""

    def __init__(self, named: Iterable[str] | None) -> None:
        if isinstance(named, str | Mapping):
            raise ConfigurationError('`labels` is a list of keys, such as ["customer_id"].')
        self.named = [checked_key(key) for key in named or ()]
        defaults = DEFAULT_KEYS if self.named or named is None else ()
        self._keys = list(dict.fromkeys([*defaults, *self.named]))

    def of_config(self, config: Any) -> Labels:
        """From its call's context too. A value that cannot be a label is passed over."""
        labels: Labels = {}
        if isinstance(config, Mapping):
            for given in (context_in(config), config.get("configurable"), config.get("metadata")):
                labels |= {
                    key: text for key in self._keys if (text := as_label(_field(given, key)))
                }
        return labels

    def source(self, key: str) -> LabelSource:
        return "default" if key in DEFAULT_KEYS and key not in self.named else "named"


def _field(given: Any, key: str) -> Any:
    try:
        return given.get(key) if isinstance(given, Mapping) else getattr(given, key, None)
    except Exception:  # A context's property is the user's code, and must not fail a write.
        return None


def merged(calls: Sequence[Labels]) -> Labels:
    """Of several calls, the first says whose a session is, and the last sets any other label."""
    first = {key: value for each in reversed(calls) for key, value in each.items()}
    last = {key: value for each in calls for key, value in each.items()}
    return last | {key: first[key] for key in DEFAULT_KEYS if key in first}


def as_label(value: Any) -> str | None:
    """Every label is text, so that 42 and "42" select the same sessions."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or (isinstance(value, int | float) and not abs(value) < 10**LONGEST):
        return None
    try:
        text = str(value)
    except Exception:  # The user's code must not fail a write.
        return None
    if not (isinstance(value, str | int | float) or _ID.fullmatch(text)):
        return None
    # Cleaning or cutting a label could make two users' equal.
    return text if text.strip() and len(text) <= LONGEST and sql_safe(text) == text else None


def checked(labels: Mapping[str, Any]) -> Labels:
    """Labels that a caller gives. A bad one is refused, so that it never selects by accident."""
    if not isinstance(labels, Mapping):
        raise ConfigurationError('`labels` is a dict, such as {"user_id": "u1"}.')
    result = {}
    for key, value in labels.items():
        if (text := as_label(value)) is None:
            is_empty = value is None or (isinstance(value, str) and not value.strip())
            problem = "is empty" if is_empty else f"must be {_RULE}"
            raise ConfigurationError(f"The value of the label {checked_key(key)!r} {problem}.")
        result[checked_key(key)] = text
    return result


def selector(labels: Mapping[str, Any] | None) -> Labels | None:
    """Labels that narrow a job which deletes. An empty dict must not widen it to everything."""
    if labels is None:
        return None
    if not (result := checked(labels)):
        raise ConfigurationError("`labels` is empty. Give a label, or leave the argument out.")
    return result


def describe(labels: Labels) -> str:
    return printable(" ".join(f"{key}={value}" for key, value in labels.items()))


def parse_labels(typed: Iterable[str] | None) -> Labels | None:
    """From `key=value` options. None if there are none."""
    labels: Labels = {}
    for each in typed or ():
        key, equals, value = each.partition("=")
        if not equals:
            raise ConfigurationError(f"Write a label as key=value, not as {each[:100]!r}.")
        if labels.setdefault(key, value) != value:
            raise ConfigurationError(f"The label {key[:100]!r} has two values. Give it only one.")
    return checked(labels) or None


def checked_key(key: Any) -> str:
    if not isinstance(key, str) or as_label(key) is None:
        raise ConfigurationError(f"A label's key is text of 1 to {LONGEST} characters.")
    return key
