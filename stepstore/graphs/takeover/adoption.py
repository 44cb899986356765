"""Makes a graph run of an old workflow.

Until the run's row exists, the old workflow stays open, and so is found again after a crash. From
then on the row is all that counts, and the queue starts its workflow as it does any other.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from stepstore.checkpoints import repository as checkpoints
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Address, Query, Saved, ref_of
from stepstore.database import Connection, Database, UnitOfWork
from stepstore.errors import ConfigurationError, ErasedError
from stepstore.graph_runs import private
from stepstore.graph_runs import repository as graph_runs
from stepstore.graph_runs.records import NewRun
from stepstore.graphs.config import run_name, thread_of
from stepstore.graphs.takeover import opaque, repository
from stepstore.graphs.takeover.old_workflow import WORKFLOW_TYPE, OldHistory, OldWorkflow
from stepstore.graphs.takeover.position import Position
from stepstore.history_sink import repository as steps
from stepstore.sessions.records import RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.sessions.remote_ids import CALL_WITHOUT_THREAD
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.writer import BlobWriter
from stepstore.streams.repository import add_stream
from stepstore.usage import repository as usage
from stepstore.values.plain import pack_value, unpack_writes


class Adoption:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        reader: BlobReader,
        writer: BlobWriter,
        converters: Converters,
    ) -> None:
        self._database = database
        self._sessions = sessions
        self._reader = reader
        self._writer = writer
        self._converters = converters
        self._threads = ThreadReader(database, reader)

    async def adopt(self, old: OldWorkflow) -> bool:
        """True for the one caller that has added its row, and so is to start its workflow.

        The old workflow is terminated, unless another run has its thread's turn.
        """
        if old.memo["method"] not in ("run", "update_state"):
            await old.terminate("A read that release 0.2 began is not taken over.")
            return False
        exists = partial(
            self._database.with_retries, partial(graph_runs.get, self._database, old.id)
        )
        try:
            is_added = not await exists() and await self._database.with_retries(
                partial(self._add, old)
            )
        except ErasedError:
            await old.terminate("Its thread was deleted.")
            return False
        if is_added or await exists():
            await old.terminate("A later release of stepstore has taken its run over.")
        return is_added

    async def _add(self, old: OldWorkflow) -> bool:
        database, namespace, described = self._database, old.client.namespace, old.described
        history, began = await old.history(), described.start_time
        named = thread_of(opaque.plain(history.arguments["config"]))
        thread, ref = named or described.id, RunRef(described.id, described.run_id, WORKFLOW_TYPE)
        context = await self._sessions.enter(namespace, thread, ref, begun=began, at=began)
        await checkpoints.shut_out_run(database, context.run)
        # A worker of release 0.2 that is still up may have gone on until just now.
        if (latest := await OldWorkflow.find(old.client, described.id)) is None:
            return False
        if not latest.is_open or latest.described.run_id != described.run_id:
            return False
        if latest.described.history_length != described.history_length:
            history = await old.history()

        own_ns = None if named else _own_ns(history) or f"call:{old.id}"
        state = None
        if _goes_on(history):
            state = await self._state(namespace, Address(thread, own_ns or "", ""), ref, history)
        else:
            await database.transact(partial(_undo, context.run))
        call, input = _call(old.memo["method"], history.arguments)
        run = NewRun(
            old.id,
            await self._name(old, named, history),
            old.memo["graph"],
            old.memo["method"],
            own_ns,
            described.id,
            workflow_run=None,
            task_queue=described.task_queue,
            streamed=old.streamed,
            keep=old.keep,
        )
        seal = partial(private.seal, self._converters, namespace, thread)
        batch, work = self._writer.batch(), UnitOfWork()
        graph_runs.add_under_way(
            work,
            run,
            context.session.id,
            await batch.add(context.session, pack_value(opaque.dump(input))),
            await seal(pack_value(opaque.dump(call))),
            state and await seal(state),
            created_at=began,
            stop="cancelled" if history.is_cancelled else None,
        )
        # A rollback and the run's cost also cover what it did before.
        chain = [each for each in (described.run_id, history.previous_run) if each]
        earlier = await repository.with_predecessors(database, chain)
        for owner in (checkpoints, steps, usage):
            owner.assign_to_graph_run(work, context.session.id, earlier, run.id)
        if run.streamed.has_chunks:
            add_stream(work, run.id, context.session.id, run.keep)
        await batch.commit(work)
        return work.is_true("allowed")

    async def _name(self, old: OldWorkflow, thread: str | None, history: OldHistory) -> str:
        """The run id that its caller chose, so that a retry of that call follows this run."""
        if thread is None:  # Its session is found by its run id.
            return old.described.id.removeprefix(CALL_WITHOUT_THREAD)
        given = opaque.plain(history.arguments["config"].get("run_id"))
        is_uuid = isinstance(history.arguments["config"].get("run_id"), opaque.Object)
        with suppress(ConfigurationError, ValueError):
            name = run_name(UUID(str(given)) if is_uuid else given)
            if name and not await graph_runs.find(
                self._database, old.client.namespace, thread, name
            ):
                return name
        return str(old.id)

    async def _state(
        self, namespace: str, root: Address, run: RunRef, history: OldHistory
    ) -> bytes:
        head = await self._root_head(namespace, root, run, history)
        since = [
            each
            for each in await self._threads.addresses(namespace, root.thread)
            if each.id > head.address.id and each.ns != root.ns
        ]
        heads = {"": head}
        for ns, last in {each.ns: each for each in since}.items():
            (saved,) = await self._threads.page(namespace, Query.at(last))
            heads[ns.removeprefix(f"{root.ns}|")] = saved
        ids = {ref_of(namespace, each): each.id for each in (head.address, *since)}
        written = await repository.writes_of_run(self._database, UUID(run.run_id), ids)
        blobs = await self._reader.contents({blob for _, blob in written})
        own_writes = defaultdict(list)
        for checkpoint, blob in written:
            own_writes[ids[checkpoint]].append(unpack_writes(blobs[blob]))
        first = {each.given.checkpoint_id: each.given for each in reversed(history.tasks)}
        given = {
            ns: await first[each.address.id].values(self._reader.contents)
            for ns, each in heads.items()
            if each.address.id in first
        }
        return Position(history, run.run_id, heads, own_writes, given).pack()

    async def _root_head(
        self, namespace: str, root: Address, run: RunRef, history: OldHistory
    ) -> Saved:
        """The run's last checkpoint or, if it has made none, the one that it loaded."""
        found = await self._threads.page(namespace, Query(root.thread, root.ns, limit=1))
        given = opaque.plain(history.arguments["config"])["configurable"]
        addressed = (given.get("checkpoint_map") or {}).get("") or given.get("checkpoint_id")
        has_made_one = "carried" in history.arguments or (found and found[0].saved_by == run.run_id)
        if addressed and not has_made_one:
            query = Query(root.thread, root.ns, addressed, limit=1)
            found = await self._threads.page(namespace, query)
        if not found:
            raise ErasedError("This run's thread was deleted.")
        return found[0]


def _goes_on(history: OldHistory) -> bool:
    """Otherwise it has run no node, or has no checkpoint, and so it starts again from its input."""
    has_begun = bool(history.tasks) or "carried" in history.arguments
    return has_begun and history.arguments["options"].get("durability") != "exit"


async def _undo(run: UUID, connection: Connection) -> None:
    await steps.undo_saver_steps(connection, run, 0)
    await checkpoints.undo_writes(connection, run, 0)


def _own_ns(history: OldHistory) -> str | None:
    given = [history.arguments.get("carried", {}), *(each.setting for each in history.tasks)]
    return next((each["private"] for each in given if each.get("private")), None)


def _call(method: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The fields of its `PrivatePart`, and its input."""
    if method == "update_state":
        as_whom = {key: arguments[key] for key in ("as_node", "task_id") if key in arguments}
        return {"config": arguments["config"], "options": as_whom}, arguments["values"]
    options = dict(arguments["options"])
    call = {"context": options.pop("context", None), "options": options}
    call |= {key: arguments[key] for key in ("config", "invokes", "left_out") if key in arguments}
    return call, arguments.get("input")
