"""Builds all that the API can do. A route only translates a request into a call of these."""

from stepstore.server.assistants import Assistants
from stepstore.server.backend import Backend
from stepstore.server.crons import Crons
from stepstore.server.items import Items
from stepstore.server.run_control import RunControl
from stepstore.server.runs import Runs
from stepstore.server.states import States
from stepstore.server.streams import Streams
from stepstore.server.threads import Threads
from stepstore.server.webhooks import Webhooks


class Services:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.webhooks = Webhooks(backend.app)
        self.items = Items(backend)
        assistants = self.assistants = Assistants(backend)
        states = self.states = States(backend, assistants)
        threads = self.threads = Threads(backend, states)
        control = self.control = RunControl(backend, threads, states)
        self.runs = Runs(backend, assistants, threads, states, control, self.webhooks)
        self.streams = Streams(backend, threads, states, control)
        self.crons = Crons(backend, assistants, threads, self.runs)
