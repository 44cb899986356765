"""What a saver keeps about one invocation of a graph or a subgraph, while its loop runs."""

from concurrent.futures import Future
from datetime import datetime

from stepstore._util.states import Unedited, state_copy
from stepstore.checkpoints.records import RunStatuses
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import Author
from stepstore.upstream.langgraph import appended_to
from stepstore.upstream.observer import LoopView


class Invocation:
    def __init__(self, loop: LoopView, thread: str, author: Author) -> None:
        self.loop, self.thread, self.author = loop, thread, author
        self.loaded_at: datetime | None = loop.loaded_at
        """A deletion of the thread after this time ends the invocation."""
        self.command = loop.command
        """The Command that it was called with, until that is recorded."""
        self.statuses = RunStatuses()
        self.keep_alive: Future[None] | None = None
        self.lost_a_write = False
        self._appended = appended_to(loop.channels)
        self.note_state()

    def note_state(self) -> None:
        """Copy the state, before the nodes of a superstep can change it in place."""
        state = state_copy(self.loop.state())
        self.node_input = NodeInput(state, self._appended, unedited=Unedited(state))
