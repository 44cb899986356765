"""Throwaway Postgres, Temporal and MinIO servers on loopback."""

import os
import secrets
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import botocore.session

from stepstore.local import LocalStack, programs
from stepstore.local.process import HOST, ServerProcess, free_ports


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
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepstore-bench-")))
        home.chmod(0o755)  # Postgres may run as another user.
        stack = cleanup.enter_context(LocalStack(home, usual_ports=False, say=print))
        stack.start_postgres()
        stack.start_temporal()
        minio = ServerProcess(home, "minio")
        cleanup.callback(minio.stop)
        aws = _start_minio(minio, home / "minio")
        s3 = botocore.session.Session().create_client(
            "s3",
            endpoint_url=aws["AWS_ENDPOINT_URL_S3"],
            aws_access_key_id=aws["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=aws["AWS_SECRET_ACCESS_KEY"],
            region_name=aws["AWS_DEFAULT_REGION"],
        )
        foreign = ("AWS_", "STEPSTORE_", "STEPLEDGER_", "TEMPORAL_", "LANGSMITH_", "LANGCHAIN_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        yield Servers(stack, s3, kept | aws | {"TEMPORAL_ADDRESS": stack.temporal_address})


def _start_minio(server: ServerProcess, data: Path) -> dict[str, str]:
    program = programs.install("minio-server", print) / "minio"
    port, console = free_ports([0, 0])
    user, password = secrets.token_hex(8), secrets.token_hex(16)
    endpoint = f"http://{HOST}:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ready() -> bool:
        try:
            with direct.open(f"{endpoint}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False

    addresses = f"--address {HOST}:{port} --console-address {HOST}:{console}".split()
    server.start(
        [program, "server", data, *addresses],
        ready,
        env={
            "PATH": os.defpath,
            "HOME": str(data.parent),
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        },
    )
    return {
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
