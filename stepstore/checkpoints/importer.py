"""Copies the threads of an AsyncPostgresSaver database."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from stepstore.checkpoints.copying import changes_of
from stepstore.checkpoints.reader import Query, ThreadReader
from stepstore.checkpoints.records import Address, Put, Saved, StepNote, TaskWrites, Writes
from stepstore.checkpoints.serde import FORMATS, StrictSerializer
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import LONG, Connection, Database, Row
from stepstore.errors import ConfigurationError, ErasedError, RefusedError, TooLargeError
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.history_sink.sink import Sink
from stepstore.history_sink.values import Typed, typed_value
from stepstore.storage_driver.batch import check_size
from stepstore.work import Progress

_SENDS = "__pregel_tasks"

# The source's statements also say `stepstore.`, which stands for whichever schema it is in.
_THREADS = """
SELECT DISTINCT thread_id FROM stepstore.checkpoints
WHERE CAST(:after AS text) IS NULL OR thread_id > :after ORDER BY 1 LIMIT 500
"""
_IDS = """
SELECT checkpoint_ns, checkpoint_id FROM stepstore.checkpoints WHERE thread_id = :thread
ORDER BY checkpoint_ns, checkpoint_id COLLATE "C"
"""
_AT = "thread_id = :thread AND checkpoint_ns = :ns"
_CHECKPOINT = f"SELECT * FROM stepstore.checkpoints WHERE {_AT} AND checkpoint_id = :id"
_VALUES = f"""
SELECT channel, type, blob FROM stepstore.checkpoint_blobs WHERE {_AT} AND type <> 'empty'
    AND (channel, version) IN (SELECT * FROM unnest(CAST(:names AS text[]), CAST(:versions AS text[])))
"""
_WRITES = f"""
SELECT * FROM stepstore.checkpoint_writes WHERE {_AT} AND checkpoint_id = :id
ORDER BY task_id, idx < 0, idx
"""
_FORMATS_USED = """
SELECT type FROM stepstore.checkpoint_blobs WHERE thread_id = :thread
UNION SELECT type FROM stepstore.checkpoint_writes WHERE thread_id = :thread
"""
_LARGEST = """
SELECT coalesce(max(size), 0) FROM (
    SELECT octet_length(blob) AS size FROM stepstore.checkpoint_blobs WHERE thread_id = :thread
    UNION ALL SELECT sum(octet_length(blob)) FROM stepstore.checkpoint_writes
    WHERE thread_id = :thread GROUP BY checkpoint_ns, checkpoint_id, task_id
) sizes
"""
_SIZE = """
SELECT coalesce(sum(pg_total_relation_size(c.oid)), 0)::bigint, count(*)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = :schema AND c.relkind = 'r' AND c.relname ~ :tables
"""


@dataclass
class ImportReport:
    threads: int = 0
    checkpoints: int = 0
    already_there: int = 0
    bytes_before: int = 0
    """The size of the source's tables."""
    bytes_after: int = 0
    """How much the store's tables and objects grew in this run."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each thread that was not copied in full was left, by thread id."""


async def import_threads(
    sink: Sink, source: Database, namespace: str, progress: Progress
) -> ImportReport:
    report = ImportReport()
    tables = {"schema": source.schema, "tables": "^checkpoint(s|_blobs|_writes)$"}
    report.bytes_before, found = await source.one(_SIZE, tables)
    if found < 3:
        raise ConfigurationError(
            f"The schema {source.schema!r} in {source.label} has no AsyncPostgresSaver tables. "
            "Check the source URL and --source-schema."
        )
    size_at_start = await _store_size(sink)
    importer = _Importer(sink, source, namespace, report)
    after = None
    while page := await source.fetch(_THREADS, {"after": after}, LONG):
        for (thread,) in page:
            try:
                await importer.copy_thread(thread, progress)
                report.threads += 1
            except (ErasedError, RefusedError, TooLargeError) as error:
                report.skipped[thread] = str(error)
        after = page[-1][0]
    report.bytes_after = await _store_size(sink) - size_at_start
    return report


async def _store_size(sink: Sink) -> int:
    database = sink.blobs.database
    tables = await database.one(_SIZE, {"schema": database.schema, "tables": "^_"})
    in_s3 = "SELECT coalesce(sum(size), 0) FROM stepstore._object WHERE in_s3"
    objects = await database.one(in_s3, None, LONG)
    return int(tables[0] + objects[0])


class _Importer:
    def __init__(self, sink: Sink, source: Database, namespace: str, report: ImportReport) -> None:
        self._blobs = sink.blobs
        self._source = source
        self._namespace = namespace
        self._report = report
        self._reader = ThreadReader(sink.blobs)
        self._writer = ThreadWriter(sink)
        self._dump = StrictSerializer(()).dumps_typed

    async def copy_thread(self, thread: str, progress: Progress) -> None:
        """Each checkpoint commits with its writes, so a stopped import resumes at the next."""
        await self._require_readable(thread)
        copied = set(await self._reader.addresses(self._namespace, thread))
        addresses = [
            Address(thread, *row) for row in await self._source.fetch(_IDS, {"thread": thread})
        ]
        # The source may have added pending writes to what was its head last time.
        last_copied = {address.ns: address for address in addresses if address in copied}
        for address in addresses:
            self._report.already_there += address in copied
            if address in copied and address != last_copied[address.ns]:
                continue
            saved = await self._source.transact(partial(self._read, address), 600)
            if saved is None:
                continue
            at = datetime.fromisoformat(typed_value(saved.head)["ts"])
            changes = changes_of(saved, at)
            for change in changes:
                if isinstance(change, Writes):
                    change.step = _step(saved, change.task, at)
            if address in copied:
                changes = await self._new_writes(address, changes)
            if changes:
                write = partial(self._writer.write, self._namespace, changes, begun=at)
                await self._blobs.persist(write)
            self._report.checkpoints += address not in copied
            progress(f"{self._report.threads:,} threads, {self._report.checkpoints:,} checkpoints")

    async def _require_readable(self, thread: str) -> None:
        """Checked first, because the start of a thread would pass for the whole of it."""
        for (kind,) in await self._source.fetch(_FORMATS_USED, {"thread": thread}, LONG):
            if kind not in (*FORMATS, "empty"):
                raise RefusedError(
                    f"It has a value stored as {kind!r}, which stepstore never reads."
                )
        (largest,) = await self._source.one(_LARGEST, {"thread": thread}, LONG)
        check_size(largest, self._blobs.max_payload_size)

    async def _new_writes(
        self, address: Address, changes: list[Put | Writes]
    ) -> list[Put | Writes]:
        found = await self._reader.page(self._namespace, Query.at(address))
        stored = [task for saved in found for task in saved.writes]
        return [c for c in changes if isinstance(c, Writes) and c.task not in stored]

    async def _read(self, address: Address, source: Connection) -> Saved | None:
        await source.script("SET TRANSACTION READ ONLY")
        at = {"thread": address.thread, "ns": address.ns, "id": address.id}
        rows = await source.fetch(_CHECKPOINT, at)
        if not rows:
            return None
        head: dict[str, Any] = rows[0]["checkpoint"]
        parent_id, versions = rows[0]["parent_checkpoint_id"], head["channel_versions"]
        values = {name: self._dump(value) for name, value in head.pop("channel_values", {}).items()}
        wanted = {"names": list(versions), "versions": [str(v) for v in versions.values()]}
        values |= {row["channel"]: _typed(row) for row in await source.fetch(_VALUES, at | wanted)}
        if head["v"] < 4 and parent_id:
            # Older checkpoints left their Sends among the parent's writes.
            earlier = await source.fetch(_WRITES, at | {"id": parent_id})
            earlier.sort(key=lambda row: (row["task_path"], row["task_id"], row["idx"]))
            if sends := [row["blob"] for row in earlier if row["channel"] == _SENDS]:
                values[_SENDS] = "msgpack", b"\xdd" + len(sends).to_bytes(4) + b"".join(sends)
                versions[_SENDS] = max(versions.values())
        tasks: dict[tuple[str, str], list[tuple[str, Typed]]] = defaultdict(list)
        for row in await source.fetch(_WRITES, at):
            tasks[row["task_id"], row["task_path"]].append((row["channel"], _typed(row)))
        writes = [(task_id, path, pairs) for (task_id, path), pairs in tasks.items()]
        metadata = self._dump(rows[0]["metadata"])
        return Saved(address, parent_id, self._dump(head), metadata, values, writes)


def _typed(row: Row) -> Typed:
    return row["type"], row["blob"] or b""


def _step(saved: Saved, task: TaskWrites, at: datetime) -> StepNote | None:
    """The source keeps no timings, and names a task only through its path."""
    task_id, path, writes = task
    name = index = None
    if pulled := re.fullmatch("~__pregel_pull, (.*)", path):
        name = pulled[1]
    elif (sent := re.fullmatch(r"~__pregel_push, (\d+), \w+", path)) and _SENDS in saved.values:
        sends = typed_value(saved.values[_SENDS])
        name, index = sends[int(sent[1])][0], f"{int(sent[1]):06d}"
    if name in (None, "__start__"):
        return None
    step = typed_value(saved.metadata).get("step", -1) + 1
    address = saved.address
    node = Node(None, str(name), step, index, address.ns or None, as_uuid(address.id))
    note = StepNote(task_id, "graph", node, "completed", at, at, writes)
    special = dict(writes)
    if not set(special) - {"__error__", "__interrupt__", "__resume__"}:
        if "__interrupt__" in special:
            note.status, note.key = "interrupted", f"{task_id}\x1fimported"
        elif "__error__" in special:
            note.status, note.error = "failed", ("Error", str(typed_value(special["__error__"])))
    elif "__interrupt__" in special or "__error__" in special:
        # It must follow the try that an earlier import recorded with this checkpoint's time.
        note.started_at = note.ended_at = at + timedelta(microseconds=1)
    return note
