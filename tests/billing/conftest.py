from collections import defaultdict
from decimal import Decimal

import pytest
from genai_prices import Usage, calc_price

from tests.support.providers import Providers

_USAGE = """
SELECT model, service_tier, sum(input_tokens)::int AS input_tokens,
    sum(cached_input_tokens)::int AS cached_input_tokens,
    sum(cache_write_tokens)::int AS cache_write_tokens, sum(output_tokens)::int AS output_tokens,
    sum(reasoning_tokens)::int AS reasoning_tokens, sum(cost) AS cost
FROM stepstore.token_usage WHERE starts_with(coalesce(session_id, 'removed'), $1) GROUP BY 1, 2
"""


@pytest.fixture
def providers():
    with Providers() as running:
        yield running


def invoice(providers, account):
    """The providers' own totals, each with the list price of its charges."""
    costs = defaultdict(Decimal)
    for charge in providers.charges:
        if charge.account == account:
            usage = Usage(
                input_tokens=charge.input,
                cache_read_tokens=charge.read,
                cache_write_tokens=charge.write,
                cache_write_1h_tokens=charge.write_1h,
                output_tokens=charge.output,
                web_searches=charge.web_searches,
                storage_searches=charge.storage_searches,
            )
            context = {"service_tier": charge.tier} if charge.tier else None
            price = calc_price(
                usage, charge.model, provider_id=charge.provider, price_context=context
            )
            costs[charge.model, charge.tier] += price.total_price
    assert costs, account
    return {key: counts | {"cost": costs[key]} for key, counts in providers.bill(account).items()}


async def recorded(sql, sessions):
    """The same from token_usage, for the sessions whose ids start so."""
    rows = await sql(_USAGE, sessions)
    return {(row.pop("model"), row.pop("service_tier")): row for row in rows}
