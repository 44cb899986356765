import os
import secrets
from http.client import HTTPConnection

from stepstore.local import programs, s3
from stepstore.local.process import HOST, ServerProcess, free_ports


class Minio(ServerProcess):
    def __init__(self, home):
        super().__init__(home, "minio")
        self._data = home / "minio"
        (self.port,) = free_ports([0])
        self.aws_environment = s3.environment(
            self.port, secrets.token_hex(8), secrets.token_hex(16)
        )

    def launch(self):
        self._data.mkdir()
        minio = programs.install("minio-server") / "minio"
        self.start(
            [minio, "server", "--address", f"{HOST}:{self.port}", self._data / "data"],
            self._ready,
            env={
                "PATH": os.defpath,
                "HOME": str(self._data),
                "MINIO_ROOT_USER": self.aws_environment["AWS_ACCESS_KEY_ID"],
                "MINIO_ROOT_PASSWORD": self.aws_environment["AWS_SECRET_ACCESS_KEY"],
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
            },
        )

    def s3_client(self):
        return s3.client(self.aws_environment)

    def _ready(self):
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()
