"""`stepstore demo`."""

import asyncio
import logging
import os
import secrets
import shlex
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from stepstore._util.text import human_bytes
from stepstore.cli.context import Opened, asynchronous, open_store
from stepstore.cli.output import progress, say
from stepstore.cli.reading import print_steps
from stepstore.errors import ConfigurationError, NotFoundError, StepstoreError

app = typer.Typer()


@app.command()
@asynchronous
async def demo(
    folder: Annotated[
        Path | None, typer.Argument(help="Text files to research. Default: Python's own library.")
    ] = None,
    report: Annotated[Path, typer.Option(help="Where to write.")] = Path("stepstore-report.md"),
) -> None:
    """Run a research agent whose state outgrows Temporal's limits. It needs no model key."""
    folder = (folder or Path(sysconfig.get_path("stdlib"))).expanduser().resolve()
    report = report.expanduser().resolve()
    if not folder.is_dir():
        raise ConfigurationError(f"{folder} is not a folder.")
    if report.is_dir() or not os.access(report.parent, os.W_OK):
        raise ConfigurationError(
            f"Cannot write the report to {report}. Give another with --report."
        )
    # One node fails on purpose. The step table shows that, so its traceback is left out.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    session = f"demo-{secrets.token_hex(3)}"
    async with open_store(temporal=True) as opened:
        summary = await _research(opened, session, folder, report)
        history = opened.store.history
        steps = await history.steps(session)
        handed_over, stored = await history.storage(session)
        say(f"\n{summary}\nThe report is in {report}\n")
        print_steps(steps)
        program = _as_started()
        say(
            f"\nTemporal and the checkpointer handed over {human_bytes(handed_over)}; "
            f"stepstore stored {human_bytes(stored)}.\n\n"
            f"See one step:\n  {program} show {session} --step 1\n"
            f"Open the viewer:\n  {program} serve"
        )
        if opened.stack:
            say(f"Start Postgres and print its URL:\n  {program} local")
        say(
            "Ask in any SQL client:\n"
            "  SELECT node, attempt, status, duration, left(delta::text, 60) AS delta\n"
            f"  FROM {opened.store.schema}.steps WHERE session_id = '{session}' ORDER BY started_at;"
        )


def _as_started() -> str:
    """How to run this program again. Under `make demo` it is not on the PATH."""
    program = sys.argv[0]
    if Path(program).name == "__main__.py":
        return shlex.join([sys.executable, "-m", "stepstore"])
    return "stepstore" if shutil.which("stepstore") == program else shlex.quote(program)


async def _research(opened: Opened, session: str, folder: Path, report: Path) -> str:
    from temporalio.client import WorkflowFailureError

    from stepstore.workers.demo_worker import ResearchWorkflow, research_worker

    client = await opened.client()
    async with research_worker(client, task_queue=session):
        handle = await client.start_workflow(
            ResearchWorkflow.run, args=[str(folder), str(report)], id=session, task_queue=session
        )
        result = asyncio.ensure_future(handle.result())
        try:
            with progress() as show:
                show(f"Researching {folder}")
                while (await asyncio.wait([result], timeout=0.3))[1]:
                    with suppress(NotFoundError):
                        for step in (await opened.store.history.steps(session))[-1:]:
                            show(f"Step {step.number}: {step.node} ({step.status})")
            return result.result()
        except WorkflowFailureError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise StepstoreError(f"The agent failed: {cause}") from error
        except asyncio.CancelledError:
            result.cancel()
            await handle.terminate(reason="The demo was interrupted.")
            raise
