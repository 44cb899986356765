"""The `stepstore` command. Commands import what they need when they run, so help is quick."""

import os
import sys

import typer

from stepstore.cli import demo, reading, retention, serving, setup
from stepstore.cli.output import note
from stepstore.errors import StepstoreError

app = typer.Typer(
    help="Delta storage, step history and checkpoints for LangGraph agents on Temporal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (demo, setup, reading, serving, retention):
    app.add_typer(commands.app)


def main() -> None:
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except StepstoreError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
