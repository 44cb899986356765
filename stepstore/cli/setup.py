"""Commands that set a store up and keep it in order."""

import asyncio
import pkgutil
import shlex
from typing import Annotated, Any

import typer

from stepstore._util.settings import variable
from stepstore._util.text import escape_id, first_line, human_bytes
from stepstore.cli.context import (
    Json,
    Local,
    Namespace,
    asynchronous,
    configured_store,
    local_stack,
    open_store,
)
from stepstore.cli.output import note, print_json, print_table, progress, say
from stepstore.errors import ConfigurationError, RefusedError

app = typer.Typer()


@app.command()
@asynchronous
async def local(
    s3: Annotated[bool, typer.Option("--s3", help="Also run SeaweedFS, as S3.")] = False,
) -> None:
    """Run Postgres and a Temporal dev server on loopback, until Ctrl-C. Their data is kept."""
    from stepstore.store import Stepstore

    with local_stack(temporal=True, s3=s3) as stack:
        stack.start_temporal()
        await Stepstore(stack.database_url, schema=_schema()).migrate()
        exports = {
            "STEPSTORE_DATABASE_URL": stack.database_url,
            "TEMPORAL_ADDRESS": stack.temporal_address,
        }
        if s3 or stack.has_s3_data:
            stack.start_s3()
            exports |= {"STEPSTORE_S3_URL": stack.s3_url, **stack.aws_environment}
        for name, value in exports.items():
            say(f"export {name}={shlex.quote(value)}")
        note(f"Temporal's UI is at {stack.temporal_ui}, and the data is in {stack.home}.")
        note("Ready. Press Ctrl-C to stop.")
        await asyncio.Event().wait()


@app.command()
@asynchronous
async def migrate(
    sql: Annotated[
        bool, typer.Option("--sql", help="Only print the SQL; connect to nothing.")
    ] = False,
    after: Annotated[
        str | None, typer.Option(help="With --sql: the revision that the schema is at.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only see whether open workflows are in the way.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Do not look for workflows that cannot be upgraded.")
    ] = False,
    local: Local = False,
) -> None:
    """Create or upgrade the schema."""
    from stepstore.graphs.takeover import own_workflows
    from stepstore.migrations import REVISIONS, migration_sql

    if check and (sql or force):
        raise ConfigurationError("--check goes with neither --sql nor --force.")
    if sql:
        print(f"BEGIN;\n\n{migration_sql(_schema(), after)}COMMIT;")
        if after == own_workflows.REVISION:
            note(
                "Run `stepstore migrate --check` before this SQL. It lists the open workflows that "
                "have called stepstore.graph under release 0.2, and must first end under it."
            )
        return
    if after:
        raise ConfigurationError(
            "--after goes with --sql. Otherwise the database says where it is."
        )
    with configured_store(temporal=True, local=local) as opened:
        try:
            before = await opened.store.migrate(force=force, check_only=check)
        except RefusedError as refusal:
            for line in f"Error: {refusal}".splitlines():  # It has one for each workflow.
                note(line)
            raise typer.Exit(1) from None
        if check:
            say(f"Nothing is in the way of migrating the schema {opened.store.schema}.")
        elif before is None or before in REVISIONS[:-1]:
            say(f"The schema {opened.store.schema} is now at revision {REVISIONS[-1]}.")
        else:
            say(f"The schema {opened.store.schema} was already at revision {before}.")


@app.command()
@asynchronous
async def doctor(
    max_lag: Annotated[str, typer.Option(help="The most reconcile lag that passes.")] = "10min",
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Check Postgres, the schema, S3, Temporal, the codec, versions and lag. Exits 1 on a fault."""
    with configured_store(temporal=True, local=local) as opened:
        if opened.stack:
            await opened.store.migrate()
        try:
            checks = await opened.store.doctor(max_lag=max_lag)
        finally:
            await opened.store.close()
    if as_json:
        print_json(checks)
    else:
        print_table(["check", "status", "detail"], [(c.name, c.status, c.detail) for c in checks])
    raise typer.Exit(any(check.status == "failed" for check in checks))


@app.command()
@asynchronous
async def reconcile(
    everything: Annotated[
        bool, typer.Option("--all", help="Look again at runs that had no steps last time.")
    ] = False,
    namespace: Namespace = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Bring every run up to date with Temporal's history, also runs from before the plugin."""
    async with open_store(temporal=True, namespace=namespace, local=local) as opened:
        with progress() as show:
            report = await opened.store.reconcile(everything=everything, progress=show)
    if as_json:
        print_json(report)
    else:
        say(f"Read {report.runs:,} runs, and added or corrected {report.corrected:,} steps.")
        for run_id, problem in report.failures.items():
            note(f"Run {run_id} is not up to date: {problem}")
    raise typer.Exit(bool(report.failures))


@app.command()
@asynchronous
async def import_checkpoints(
    source_url: Annotated[
        str,
        typer.Argument(envvar="STEPSTORE_SOURCE_URL", help="The AsyncPostgresSaver's database."),
    ],
    source_schema: Annotated[str, typer.Option(help="The schema of its tables.")] = "public",
    serde: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:OBJECT", help="Its saver's serializer, such as an EncryptedSerializer."
        ),
    ] = None,
    namespace: Namespace = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Copy an AsyncPostgresSaver and an AsyncPostgresStore, which are only read. It can resume."""
    async with open_store(namespace=namespace, local=local) as opened:
        with progress() as show:
            report = await opened.store.import_checkpoints(
                source_url, source_schema=source_schema, serde=_serializer(serde), progress=show
            )
    if as_json:
        print_json(report)
    else:
        say(
            f"Copied {report.checkpoints:,} checkpoints of {report.threads:,} threads; "
            f"{report.already_there:,} were there already.\n"
            f"The source takes {human_bytes(report.bytes_before)}; "
            f"the store grew by {human_bytes(report.bytes_after)}."
        )
        if report.memories:
            say(f"Items of the Store: {report.memories:,}. They are in `store.memories()`.")
        for thread, reason in report.skipped.items():
            note(f"Thread {escape_id(thread)} was not copied in full: {reason}")
    raise typer.Exit(bool(report.skipped))


def _serializer(name: str | None) -> Any:
    try:
        return None if name is None else pkgutil.resolve_name(name)
    except Exception as error:  # Importing it runs the application's code, which may lack its key.
        raise ConfigurationError(
            f"Cannot use --serde {name}: {first_line(error)}. Its form is module:object."
        ) from error


def _schema() -> str:
    return variable("STEPSTORE_SCHEMA") or "stepstore"
