"""`stepstore export`, with its lines counted and thrown away."""

import io
import os
import sys
import time
from contextlib import redirect_stdout

from benchmarks.jobs import protocol
from stepstore import cli


class LineCounter(io.RawIOBase):
    lines = 0

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:
        self.lines += bytes(data).count(b"\n")
        return len(data)


def main(url: str, **_: object) -> dict:
    os.environ["STEPSTORE_DATABASE_URL"] = url
    sys.argv = ["stepstore", "export", "--format", "jsonl"]
    counter = LineCounter()
    protocol.ready()
    began = time.perf_counter()
    with io.TextIOWrapper(io.BufferedWriter(counter), "utf-8") as output, redirect_stdout(output):
        try:
            cli.main()
        except SystemExit as ending:
            if ending.code:
                raise
    return {"seconds": time.perf_counter() - began, "lines": counter.lines}


if __name__ == "__main__":
    protocol.serve(main)
