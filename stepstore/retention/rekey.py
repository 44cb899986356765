"""Passes every key and body through the codec again, and clears what was stored around it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from stepstore._util.concurrency import Progress
from stepstore.api_rows import documents
from stepstore.checkpoints import repository as checkpoints
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError
from stepstore.graph_runs import private
from stepstore.graph_runs import repository as graph_runs
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.memories.sealing import Sealer
from stepstore.retention.copies import CopyRenewer
from stepstore.retention.lease import lease
from stepstore.retention.log import logged
from stepstore.sessions import label_repository, namespace_repository, run_repository
from stepstore.sessions import repository as sessions
from stepstore.sessions.namespaces import Namespaces
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.codecs import CODEC_SETTING, Converters
from stepstore.storage_driver.repository import scopes_in
from stepstore.storage_driver.rewriter import Rewriter


@dataclass
class RekeyReport:
    """What `store.rekey` stored again."""

    keys: int = 0
    bodies: int = 0
    memories: int = 0
    copies: int = 0
    """Steps whose plain copy of a delta or an error was cleared or redacted."""
    plain_namespaces: list[str] = field(default_factory=list)
    """Those that have no codec, and stay so."""
    failures: dict[str, str] = field(default_factory=dict)
    """Objects under the old key that could not be deleted, each with why."""


async def encoded_namespaces(database: Database, converters: Converters, own: str) -> list[str]:
    """The namespaces that require a codec. If none does yet, this process's `own`, if it has one."""
    known = await namespace_repository.list_namespaces(database)
    return [each.name for each in known if each.has_codec] or [
        own for each in known if each.name == own and converters.codec(own)
    ]


async def rekey(
    database: Database,
    namespaces: Namespaces,
    converters: Converters,
    policy: CopyPolicy,
    copies: CopyRenewer,
    rewriter: Rewriter,
    bodies: Bodies,
    sealer: Sealer,
    own: str,
    named_labels: Sequence[str],
    progress: Progress,
) -> RekeyReport:
    database, report = database.with_timeout(LONG), RekeyReport()
    encoded = await encoded_namespaces(database, converters, own)
    # Redacting may move a value into a new blob. A process with a codec would encode that blob, and
    # so lock out the workers of a namespace that has none.
    only_redacts = policy.restricts_copies and not converters.codec(own)
    redacted = [own] if only_redacts and await namespaces.has_codec(own) is False else []
    if redacted:
        encoded = [name for name in encoded if converters.codec(name)]
    if not (encoded or redacted) or not all(map(converters.codec, encoded)):
        raise ConfigurationError(
            f"rekey needs a namespace that has been used, and {CODEC_SETTING} with a codec that "
            "decodes the old key and encodes with the new."
        )
    await bodies.require_s3_url()
    async with logged(database, "rekey") as details, lease(database):
        for name in encoded:
            # A codec that cannot encode must fail before other writers are made to need it.
            await converters.decode(name, "", await converters.encode(name, "", b"probe"))
        for name in encoded:
            await namespace_repository.set_namespace(database, name, has_codec=True)
        for name in redacted:
            await namespace_repository.set_namespace(database, name, restricts_copy=True)
        # Copies come before bodies, because a value that leaves its row may reuse a blob that is
        # still plain.
        if policy.restricts_copies or not policy.keeps_copies:
            for name in (*encoded, *redacted):
                async for session in sessions.sessions_in(database, name):
                    report.copies += await copies.renew(session)
                    await run_repository.clear_run_errors(database, session.id)
                    await checkpoints.clear_error(database, session.id)
                    await graph_runs.clear_errors(database, session.id)
                    progress(f"Cleared {report.copies:,} copies")
        for name in (*encoded, *redacted):
            await label_repository.drop_default_labels(database, name, named_labels)
        for name in encoded:
            await private.store_again(database, converters, name, encoded=True)
            report.memories += await sealer.store_again(database, name, encoded=True)
            await documents.store_again(database, converters, name, encoded=True)
        async for scope in scopes_in(database, encoded):
            report.bodies += await rewriter.store_again(scope, encoded=True)
            report.keys += 1
            progress(f"Encoded {report.bodies:,} bodies")
        known = await namespace_repository.list_namespaces(database)
        report.plain_namespaces = sorted(each.name for each in known if not each.has_codec)
        report.failures = await bodies.empty_trash(progress)
        details |= asdict(report) | {"failures": len(report.failures)}
    return report
