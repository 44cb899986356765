"""Prices of calls that are stored already."""

import asyncio
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial

from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError
from stepstore.usage import repository
from stepstore.usage.prices import list_price
from stepstore.usage.records import UnpricedCall
from stepstore.usage.usage import Usage


async def set_currency(database: Database, code: str) -> None:
    if not re.fullmatch("[A-Za-z]{3}", code):
        raise ConfigurationError(f"{code[:20]!r} is not a currency's code, such as USD or EUR.")
    await database.transact(partial(repository.set_currency, code=code.upper()))


async def fill_in(database: Database) -> int:
    priced, database = 0, database.with_timeout(LONG)
    async for calls in repository.unpriced_calls(database):
        if prices := await asyncio.to_thread(_prices, calls):
            await repository.set_list_costs(database, prices)
            priced += len(prices)
    return priced


def _prices(calls: Sequence[UnpricedCall]) -> list[tuple[int, int, str, Decimal]]:
    prices = (list_price(Usage(c.model, c.provider, c.service_tier, c.counts), c.at) for c in calls)
    return [
        (call.mark, call.nonce, *price) for call, price in zip(calls, prices, strict=True) if price
    ]
