"""The `stepstore` command. Commands import what they need when they run, so help is quick."""

import io
import sys

import typer

from stepstore.cli import api, costs, demo, namespace, reading, retention, serving, setup
from stepstore.cli.output import note
from stepstore.errors import StepstoreError

app = typer.Typer(
    help="Payload storage, step history and checkpoints for LangGraph agents on Temporal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (demo, api, setup, reading, costs, serving, retention, namespace):
    app.add_typer(commands.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app()
    except StepstoreError as error:
        note(f"Error: {error}")
        sys.exit(1)
