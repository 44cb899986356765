"""A search's filter, as conditions that both Python and SQL can test.

Postgres tests an item's plain copy. Under a codec there is none, and Python tests the decoded value.
"""

import json
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.errors import InvalidItemError
from stepstore.memories.as_json import copy_for_jsonb

_ORDERINGS = {
    "$gt": (operator.gt, ">"),
    "$gte": (operator.ge, ">="),
    "$lt": (operator.lt, "<"),
    "$lte": (operator.le, "<="),
}
_OPERATORS = ("$eq", "$ne", *_ORDERINGS)
_NUMERIC_TEXT = r"-?[0-9]{1,255}(\.[0-9]{1,255})?"
_MOST_CONDITIONS = 1000


@dataclass(frozen=True, slots=True)
class Condition:
    """A missing field counts as null.

    Two numbers are ordered by value, also where one is written as text. Other texts are ordered
    by code point, which suits ISO dates. Nothing else has an order.
    """

    fields: tuple[str, ...]
    operator: str
    operand: Any

    def holds(self, value: Any) -> bool:
        for field in self.fields:
            value = value.get(field) if isinstance(value, dict) else None
        if self.operator not in _ORDERINGS:
            return _equal(value, self.operand) == (self.operator == "$eq")
        compare = _ORDERINGS[self.operator][0]
        number, bound = _as_number(value), _as_number(self.operand)
        if number is not None and bound is not None:
            return bool(compare(number, bound))
        both_text = isinstance(value, str) and isinstance(self.operand, str)
        return both_text and bool(compare(value, self.operand))

    def as_sql(self, name: str) -> tuple[str, dict[str, Any]]:
        """A test of the column `plain_copy`, and its parameters, which all start with `name`."""
        params: dict[str, Any] = {f"{name}_{n}": sql_safe(f) for n, f in enumerate(self.fields)}
        field = f"(plain_copy{''.join(f' -> CAST(:{each} AS text)' for each in params)})"
        if self.operator not in _ORDERINGS:
            params[name] = copy_for_jsonb(json.dumps(self.operand, ensure_ascii=False))
            sign = "=" if self.operator == "$eq" else "<>"
            return f"coalesce({field}, 'null') {sign} CAST(:{name} AS jsonb)", params
        sign, text = _ORDERINGS[self.operator][1], f"({field} #>> '{{}}')"
        params[f"{name}_number"] = _as_number(self.operand)
        params[f"{name}_text"] = sql_safe(self.operand) if isinstance(self.operand, str) else None
        sql = f"""CASE
            WHEN CAST(:{name}_number AS numeric) IS NOT NULL
                AND (jsonb_typeof({field}) = 'number' OR {text} ~ '^{_NUMERIC_TEXT}$$')
                THEN CAST({text} AS numeric) {sign} :{name}_number
            WHEN jsonb_typeof({field}) = 'string'
                THEN {text} COLLATE "C" {sign} CAST(:{name}_text AS text) END"""
        return sql, params


def conditions_of(given: Mapping[str, Any]) -> list[Condition]:
    """`given` is plain JSON data."""
    conditions = [each for key, wanted in given.items() for each in _on_field((key,), wanted)]
    if sum(len(each.fields) for each in conditions) > _MOST_CONDITIONS:
        raise InvalidItemError(f"A filter names at most {_MOST_CONDITIONS:,} fields.")
    return conditions


def _on_field(fields: tuple[str, ...], wanted: Any) -> Iterator[Condition]:
    if not isinstance(wanted, dict):
        yield Condition(fields, "$eq", wanted)
        return
    for key, operand in wanted.items():
        if key in _OPERATORS:
            yield Condition(fields, key, operand)
        elif key.startswith("$"):
            raise InvalidItemError(
                f"Unsupported operator: {key[:50]!r}. A filter may use {', '.join(_OPERATORS)}."
            )
        else:
            yield from _on_field((*fields, key), operand)


def _as_number(value: Any) -> Decimal | None:
    is_numeric_text = isinstance(value, str) and re.fullmatch(_NUMERIC_TEXT, value)
    return Decimal(str(value)) if is_numeric_text or type(value) in (int, float) else None


def _equal(one: Any, other: Any) -> bool:
    """As in JSON, where true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
