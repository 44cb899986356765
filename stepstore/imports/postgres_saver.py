"""Copies the threads of an AsyncPostgresSaver database, and then the items of its Store."""

import logging
import re
from datetime import datetime, timedelta
from functools import partial

from langgraph.checkpoint.serde.base import SerializerProtocol

from stepstore._util.concurrency import Progress
from stepstore.checkpoints import inputs
from stepstore.checkpoints.copying import changes_of
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Address, Put, Query, Saved, StepNote, TaskWrites, Writes
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, ErasedError, RefusedError, TooLargeError
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.history_sink.rows import distinct_key
from stepstore.imports import postgres_saver_queries as source_sql
from stepstore.imports.postgres_store import ItemImporter
from stepstore.imports.report import ImportReport
from stepstore.imports.source_values import (
    SERDE_SETTING,
    SourceValues,
    UnreadableError,
    is_encrypted,
    require_format,
)
from stepstore.sessions.namespace_repository import get_namespace
from stepstore.storage_driver.codecs import CODEC_SETTING
from stepstore.storage_driver.repository import bytes_in_s3
from stepstore.storage_driver.writer import check_size
from stepstore.upstream.channels import ERROR, INTERRUPT, RESUME, SENDS, START
from stepstore.values.plain import typed_value
from stepstore.values.serializer import StrictSerializer

logger = logging.getLogger("stepstore")


class Importer:
    def __init__(
        self,
        database: Database,
        reader: ThreadReader,
        writer: ThreadWriter,
        source: Database,
        namespace: str,
        max_payload_size: int,
        serde: SerializerProtocol | None,
        has_codec: bool,
        items: ItemImporter,
    ) -> None:
        """`has_codec` says that this process has a payload codec for the namespace."""
        if serde is not None and (isinstance(serde, type) or not hasattr(serde, "loads_typed")):
            raise ConfigurationError(
                f"{SERDE_SETTING} must be the serializer object that the source's saver was "
                "given, such as an EncryptedSerializer, and not a class or a function."
            )
        self._values = SourceValues(serde)
        self._has_codec = has_codec
        self._items = items
        self._database = database.with_timeout(LONG)
        self._reader = reader
        self._writer = writer
        self._source = source.with_timeout(LONG)
        self._namespace = namespace
        self._limit = max_payload_size
        self._report = ImportReport()
        self._dump = StrictSerializer(()).dumps_typed

    async def run(self, progress: Progress) -> ImportReport:
        report, source = self._report, self._source
        saver_sizes = await source.table_sizes(source_sql.TABLE_NAMES)
        has_saver, store_sizes = len(saver_sizes) == 3, await self._items.source_sizes()
        if not (has_saver or store_sizes):
            raise ConfigurationError(
                f"The schema {source.schema!r} in {source.label} has no AsyncPostgresSaver tables, "
                "and none of an AsyncPostgresStore. Check the source URL and --source-schema."
            )
        report.bytes_before, size_at_start = (
            sum(saver_sizes + store_sizes),
            await self._store_size(),
        )
        if has_saver:
            await self._copy_threads(progress)
        if store_sizes:
            await self._items.run(report, progress)
        report.bytes_after = await self._store_size() - size_at_start
        return report

    async def _copy_threads(self, progress: Progress) -> None:
        await self._check_encryption()
        report, unreadable = self._report, None
        async for thread in source_sql.threads(self._source):
            try:
                await self._copy_thread(thread, progress)
                report.threads += 1
            except (ErasedError, RefusedError, TooLargeError) as error:
                report.skipped[thread] = str(error)
                unreadable = error if isinstance(error, UnreadableError) else unreadable
        if unreadable and not report.threads:
            raise ConfigurationError(f"No thread was copied. {unreadable}") from unreadable

    async def _check_encryption(self) -> None:
        """Refuse to store unencrypted what the source has encrypted."""
        known = await get_namespace(self._database, self._namespace)
        # Where a namespace requires a codec, a process without one cannot write.
        is_encoded = self._has_codec or (known and known.has_codec)
        if self._values.is_custom:
            if not is_encoded:
                logger.warning(
                    "Namespace %r has no payload codec. If the source's serializer encrypts, its "
                    "threads are now stored unencrypted.",
                    self._namespace,
                )
        elif kind := next(filter(is_encrypted, await source_sql.formats(self._source)), None):
            if not self._values.decrypts:
                raise ConfigurationError(
                    f"The source has encrypted values, stored as {kind!r}. Give the serializer "
                    f"that its saver was given as {SERDE_SETTING}."
                )
            if not is_encoded:
                raise ConfigurationError(
                    f"The source is encrypted, but namespace {self._namespace!r} has no payload "
                    "codec, so its threads would be stored in the clear. Give the workers a codec "
                    f"that encrypts, and set it here as {CODEC_SETTING}."
                )

    async def _store_size(self) -> int:
        return sum(await self._database.table_sizes("^_")) + await bytes_in_s3(self._database)

    async def _copy_thread(self, thread: str, progress: Progress) -> None:
        """Each checkpoint commits with its writes, so a stopped import resumes at the next."""
        await self._require_readable(thread)
        copied = set(await self._reader.addresses(self._namespace, thread))
        addresses = await source_sql.addresses(self._source, thread)
        # The newest checkpoint of an earlier import may have gained pending writes since.
        last_copied = {address.ns: address for address in addresses if address in copied}
        for address in addresses:
            self._report.already_there += address in copied
            if address in copied and address != last_copied[address.ns]:
                continue
            read = partial(source_sql.read, address, self._dump, self._values.convert)
            saved = await self._source.transact(read)
            if saved is None:
                continue
            at = datetime.fromisoformat(typed_value(saved.head)["ts"])
            changes = changes_of(saved, at)
            node_input = inputs.input_of_checkpoint(saved)
            for change in changes:
                if isinstance(change, Put):
                    change.inputs = inputs.stored_input_notes(saved, at)
                elif step := _step(saved, change.task, at):
                    change.step, step.node_input = step, node_input
            if address in copied:
                changes = await self._new_writes(address, changes)
            if changes:
                write = partial(self._writer.write, self._namespace, changes, begun=at)
                await self._database.with_retries(write)
            self._report.checkpoints += address not in copied
            progress(f"{self._report.threads:,} threads, {self._report.checkpoints:,} checkpoints")

    async def _require_readable(self, thread: str) -> None:
        """Checked before any is copied, since a thread that was cut short would look complete."""
        check_size(await source_sql.largest_value(self._source, thread), self._limit)
        if self._values.decrypts or self._values.is_custom:
            async for value in source_sql.stored_values(self._source, thread):
                check_size(len(self._values.convert(value)[1]), self._limit)
        else:
            for kind in await source_sql.formats(self._source, thread):
                require_format(kind)

    async def _new_writes(
        self, address: Address, changes: list[Put | Writes]
    ) -> list[Put | Writes]:
        found = await self._reader.page(self._namespace, Query.at(address))
        stored = [task for saved in found for task in saved.writes]
        return [c for c in changes if isinstance(c, Writes) and c.task not in stored]


def _step(saved: Saved, task: TaskWrites, at: datetime) -> StepNote | None:
    """The source keeps no timings, and names a task only through its path."""
    task_id, path, writes = task
    name = index = None
    if pulled := re.fullmatch("~__pregel_pull, (.*)", path):
        name = pulled[1]
    elif (sent := re.fullmatch(r"~__pregel_push, (\d+), \w+", path)) and SENDS in saved.values:
        sends = typed_value(saved.values[SENDS])
        name, index = sends[int(sent[1])][0], f"{int(sent[1]):06d}"
    if name in (None, START):
        return None
    step = typed_value(saved.metadata).get("step", -1) + 1
    address = saved.address
    node = Node(None, str(name), step, index, address.ns or None, as_uuid(address.id))
    note = StepNote(task_id, "graph", node, "completed", at, at, writes)
    special = dict(writes)
    if not set(special) - {ERROR, INTERRUPT, RESUME}:
        if INTERRUPT in special:
            note.status, note.key = "interrupted", distinct_key(task_id, "imported")
        elif ERROR in special:
            note.status, note.error = "failed", ("Error", str(typed_value(special[ERROR])))
    elif INTERRUPT in special or ERROR in special:
        # The task succeeded after an interrupt or an error. An earlier import may have recorded
        # that first try at the checkpoint's time, and this one must sort after it.
        note.started_at = note.ended_at = at + timedelta(microseconds=1)
    return note
