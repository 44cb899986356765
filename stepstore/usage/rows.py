"""Turns calls into priced rows of the model call table."""

from collections import Counter, defaultdict
from dataclasses import replace
from decimal import Decimal
from typing import Any

from stepstore._util.text import sql_safe, to_bytes
from stepstore.sessions.records import RunContext
from stepstore.usage.meter import Call, Meter
from stepstore.usage.prices import list_price
from stepstore.usage.records import COUNTS, FROM_RESULT, ModelCallRow, Usage


def rows_of(
    meter: Meter, call: Call, context: RunContext | None, unwatched: int = FROM_RESULT
) -> list[ModelCallRow]:
    """One for each model that worked on the call. The prices must have been loaded."""
    origin = meter.origin
    if call.mark is None or context is None:
        call.mark = _mark(meter, call, context)
    by_model: dict[str | None, list[Usage]] = defaultdict(list)
    for usage in call.passes:
        by_model[usage.model].append(usage)
    rows = []
    for index, passes in enumerate(by_model.values()):
        # Each pass has a price of its own, since a long prompt can have a higher rate.
        prices = [list_price(usage, call.at) for usage in passes]
        costs = [price.cost for price in prices if price.cost is not None]
        counts = Counter[str]()
        for usage in passes:
            counts.update(usage.counts)
        row = ModelCallRow(
            mark=call.mark,
            nonce=call.nonce + index if call.watched else unwatched - index,
            session=context.session.id if context else None,
            namespace=None,
            run=context.run if context else None,
            graph_run=origin.graph_run if context else None,
            key=origin.key,
            attempt=origin.attempt,
            graph=origin.graph and sql_safe(origin.graph),
            agent=sql_safe(call.agent or origin.agent or "") or None,
            node=sql_safe(origin.node),
            called_at=call.at,
            failed=meter.failed,
            model=passes[0].model,
            provider=prices[0].provider,
            service_tier=passes[0].service_tier,
            list_cost=sum(costs, Decimal()) if len(costs) == len(prices) else None,
            other_counts={name: n for name, n in counts.items() if name not in COUNTS} or None,
            tool_uses=sum(passes[0].tool_uses.values()) or None,
            tool_list_cost=prices[0].tool_cost,
            **{name: counts.get(name) for name in COUNTS},
        )
        rows.append(row if context else _without_ids(row, origin.namespace))
    return rows


def _without_ids(row: ModelCallRow, namespace: str) -> ModelCallRow:
    """For a call that is written after its session was removed."""
    day = row.called_at.replace(hour=0, minute=0, second=0, microsecond=0)
    ids: dict[str, Any] = dict.fromkeys(("key", "attempt", "graph", "agent", "node"))
    return replace(row, namespace=namespace, called_at=day, **ids)


def _mark(meter: Meter, call: Call, context: RunContext | None) -> int:
    if context is None:
        return call.nonce
    origin = meter.origin
    place = (context.run, origin.key, origin.attempt or call.nonce, call.number)
    digest = context.session.digest(to_bytes(call.id or repr(place)))
    return int.from_bytes(digest.bytes[:8], signed=True)
