"""Prices of calls that are stored already."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial

from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError
from stepstore.usage import repository
from stepstore.usage.prices import list_price
from stepstore.usage.records import ListPrice, UnpricedCall


async def set_currency(database: Database, code: str) -> None:
    if not re.fullmatch("[A-Za-z]{3}", code):
        raise ConfigurationError(f"{code[:20]!r} is not a currency's code, such as USD or EUR.")
    await database.transact(partial(repository.set_currency, code=code.upper()))


async def fill_in(database: Database) -> int:
    priced, database = 0, database.with_timeout(LONG)
    async for calls in repository.unpriced_calls(database):
        if prices := await asyncio.to_thread(_prices, calls):
            await repository.set_list_costs(database, prices)
            priced += sum(price.cost is not None for _, price in prices)
    return priced


def _prices(calls: Sequence[UnpricedCall]) -> list[tuple[UnpricedCall, ListPrice]]:
    prices = ((call, list_price(call.usage, call.at)) for call in calls)
    return [(call, price) for call, price in prices if price.cost is not None or price.tool_cost]
