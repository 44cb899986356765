"""Throwaway Postgres, Temporal and MinIO servers on loopback."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepstore.local import LocalStack
from tests.support.minio import Minio
from tests.support.servers import isolate_environment


@dataclass
class Servers:
    stack: LocalStack
    s3: Any
    environment: dict[str, str]
    """For child processes. It names these servers and none of the user's own."""

    def postgres_cpu_seconds(self) -> float:
        """Of the postmaster and of the backends that have ended."""
        times = self.stack.postgres.find().cpu_times()
        return times.user + times.system + times.children_user + times.children_system


@contextmanager
def running() -> Iterator[Servers]:
    isolate_environment()
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepstore-bench-")))
        home.chmod(0o755)  # Postgres may run as another user.
        stack = cleanup.enter_context(LocalStack(home, usual_ports=False, say=print))
        stack.start_postgres()
        stack.start_temporal()
        minio = Minio(home)
        cleanup.callback(minio.stop)
        minio.launch()
        own = minio.aws_environment | {"TEMPORAL_ADDRESS": stack.temporal_address}
        yield Servers(stack, minio.s3_client(), dict(os.environ) | own)
