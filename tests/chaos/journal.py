"""What the workers were doing and which errors they met: the evidence that a fault hit a run."""

import json
import os
import time
from collections import Counter, defaultdict


def note(path, event, run):
    # One unbuffered append, so that the line outlives a SIGKILL.
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps([time.time(), os.getpid(), event, run]).encode() + b"\n")


class Journal:
    def __init__(self, path):
        self.path = path
        path.touch()
        self._offset = 0
        self._busy = defaultdict(Counter)
        self._troubles = []
        self._ended = 0

    def ended(self):
        """How many nodes and checkpoint operations have ended."""
        self._catch_up()
        return self._ended

    def busy(self, pid):
        """The runs with a node or a checkpoint operation under way in a process."""
        self._catch_up()
        return set(+self._busy[pid])

    def troubled(self, server, since):
        """The runs for which a call to a server has failed, or been held up by the proxy."""
        self._catch_up()
        return {run for at, event, run in self._troubles if event == server and at >= since}

    def _catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            at, pid, event, run = json.loads(line)
            if event in ("begin", "end"):
                self._busy[pid][run] += 1 if event == "begin" else -1
                self._ended += event == "end"
            else:
                self._troubles.append((at, event, run))
