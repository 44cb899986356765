"""Commands for figures and prices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepstore._util.text import human_bytes
from stepstore.cli.context import Json, Label, Local, Namespace, asynchronous, labels_of, open_store
from stepstore.cli.output import print_json, print_table, say
from stepstore.cli.reading import Since, Until

if TYPE_CHECKING:
    from stepstore.history.records import Stats

app = typer.Typer()


@app.command()
@asynchronous
async def stats(
    label: Label = None,
    since: Since = None,
    until: Until = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Summarise nodes, tokens, cost and storage."""
    async with open_store(namespace=namespace) as opened:
        found = await opened.store.history.stats(labels=labels_of(label), since=since, until=until)
    if as_json:
        print_json(found)
        return
    _print_rows(found.nodes)
    _print_rows(found.tokens)
    if found.tokens:
        _print_total(found)
    storage = found.storage
    say(
        f"{human_bytes(storage['payload_bytes'])} handed over in {storage['blobs']:,} blobs; "
        f"{human_bytes(storage['stored_bytes'])} stored, "
        f"{human_bytes(storage['s3_bytes'])} of it in S3."
    )


def _print_rows(rows: Sequence[dict[str, Any]]) -> None:
    def cell(name: str, value: Any) -> Any:
        if name == "cost":
            return "no price" if value is None else f"{value:,.4f}"
        return round(value, 4) if isinstance(value, float) else value

    if rows:
        headers = [name.removesuffix("_tokens").replace("_", " ") for name in rows[0]]
        print_table(headers, [[cell(*item) for item in row.items()] for row in rows])
        say()


def _print_total(found: "Stats") -> None:
    calls, unpriced, cost = (
        sum(row[name] or 0 for row in found.tokens) for name in ("calls", "unpriced_calls", "cost")
    )
    amount = f"{cost:,.4f} {found.currency or ''}".strip()
    if not unpriced:
        say(f"{calls:,} model calls cost {amount}.")
    else:
        rest = f"; the others cost {amount}" if unpriced < calls else ""
        say(f"{unpriced:,} of {calls:,} model calls have no price{rest}.")
    if found.currency is None:
        say("If model_prices is in US dollars, `stepstore prices --currency USD` adds list prices.")


@app.command()
@asynchronous
async def prices(
    currency: Annotated[
        str | None,
        typer.Option(help="State that of model_prices. List prices are shown only beside USD."),
    ] = None,
    local: Local = False,
) -> None:
    """Give a list price to each model call that has none."""
    async with open_store(local=local) as opened:
        priced = await opened.store.update_prices(currency=currency)
    if currency:
        shown = "used for other models" if currency.upper() == "USD" else "left out"
        say(f"model_prices is in {currency.upper()}, so list prices are {shown}.")
    say(f"{priced:,} model calls had no list price and now have one.")
