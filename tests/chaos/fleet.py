"""The worker processes."""

import multiprocessing

from tests.chaos import worker

# Forked from a process that has done the imports, a replacement is at work within a second.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["tests.chaos.worker", "stepstore.checkpoints.activity", "aioboto3"]
)


class WorkerProcess:
    def __init__(self, environment, journal, without):
        self.trap = _processes.RawValue("i", worker.Trap.NONE)
        self.release = 0
        self._arguments = environment, journal, self.trap, without
        self.process = None

    def start(self):
        arguments = *self._arguments, self.release
        self.process = _processes.Process(target=worker.main, args=arguments, daemon=True)
        self.process.start()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.join()
