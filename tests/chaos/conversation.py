"""A user who sends turns to a busy thread, sends some twice, and cancels others."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import asyncpg
from temporalio.service import RPCError

from stepstore.errors import GraphChangedError, RefusedError, RunCancelledError, UnavailableError
from tests.chaos.chat import CHATS, SECRET

MODES = ["updates", "custom", "retries"]
_OUTAGES = (
    *(OSError, asyncpg.InterfaceError, asyncpg.InternalClientError),
    *(asyncpg.OperatorInterventionError, asyncpg.PostgresConnectionError),
)
WRITTEN = """
SELECT r.name, ARRAY(
    SELECT 'checkpoint ' || id FROM stepstore._checkpoint WHERE graph_run = r.id
    UNION ALL SELECT 'write ' || position FROM stepstore._checkpoint_write
        WHERE session = r.session AND graph_run = r.id
    UNION ALL SELECT 'chunk ' || position FROM stepstore._stream_batch WHERE stream = r.id
) AS written
FROM stepstore._graph_run r JOIN stepstore._scope s ON s.id = r.session WHERE s.name = $1
"""


async def through_outages(call):
    while True:
        with suppress(RPCError, UnavailableError, RefusedError):
            return await call()
        await asyncio.sleep(0.5)


async def query(sql, *arguments):
    while True:
        with suppress(*_OUTAGES):
            return await sql(*arguments)
        await asyncio.sleep(0.5)


@dataclass
class Turn:
    id: str
    topic: str
    if_busy: str
    is_sent_twice: bool
    is_cancelled: bool
    chunks_to_read: int
    """The user goes on after this many, so that a run is stopped at any point on any machine."""
    read: list = field(default_factory=list)
    was_running: bool = False
    """What `cancel` returned."""
    stopped_at: float | None = None
    """When a call that stops this run first returned."""
    written: set | None = None
    """What the run had stored by then."""

    @property
    def tokens(self):
        return f"{SECRET}config-{self.topic[:8]}", f"{SECRET}context-{self.topic[:8]}"

    @property
    def question(self):
        return {"from": "user", "turn": self.id}


class Conversation:
    def __init__(self, thread, activity_per, rng):
        self.thread, self.activity_per, self.graph = thread, activity_per, CHATS[activity_per]
        self.config = {"configurable": {"thread_id": thread}}
        self.turns = [
            Turn(
                f"turn-{number}",
                rng.randbytes(1000).hex(),
                rng.choice(["enqueue", "enqueue", "enqueue", "interrupt", "rollback"]),
                is_sent_twice=rng.random() < 0.4,
                is_cancelled=rng.random() < 0.25,
                chunks_to_read=rng.choice([0, 0, 0, 1, 3, 5, 9]),
            )
            for number in range(4)
        ]

    async def hold(self, app, sql):
        """Leaves its last runs unread, since a reader would help their queue along."""
        for number, turn in enumerate(self.turns):
            await self._send(app, turn)
            if turn.if_busy != "enqueue":
                await self._note_stop(sql, self.turns[:number])
            await self._read(app, turn)
            if turn.is_cancelled:
                turn.was_running = await through_outages(
                    lambda turn=turn: app.cancel(self.config, run_id=turn.id)
                )
                await self._note_stop(sql, [turn])
            # A late retry must neither run again, nor stop the runs that came after it.
            for earlier in self.turns[max(number - 1, 0) : number + 1]:
                if earlier.is_sent_twice:
                    await self._send(app, earlier)

    async def _send(self, app, turn):
        in_config, in_context = turn.tokens
        await through_outages(
            lambda: app.start(
                {"messages": [turn.question], "topic": turn.topic},
                {"run_id": turn.id, "configurable": {"thread_id": self.thread, "token": in_config}},
                context={"token": in_context},
                stream_mode=MODES,
                if_busy=turn.if_busy,
            )
        )

    async def _read(self, app, turn):
        cursor = None

        async def take():
            nonlocal cursor
            async with aclosing(app.join(self.config, run_id=turn.id, after=cursor)) as chunks:
                if chunk := await anext(chunks, None):
                    turn.read.append(chunk)
                    cursor = chunks.cursor
                return chunk

        with suppress(RunCancelledError, GraphChangedError):  # The oracle judges its status.
            while len(turn.read) < turn.chunks_to_read and await through_outages(take):
                pass

    async def _note_stop(self, sql, turns):
        now = time.time()
        written = {row["name"]: row["written"] for row in await query(sql, WRITTEN, self.thread)}
        for turn in turns:
            if turn.stopped_at is None:
                turn.stopped_at, turn.written = now, set(written.get(turn.id, ()))
