"""Servers that only these tests need."""

import datetime
import os
import shutil
import signal
import subprocess
from urllib.parse import quote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from stepstore.local import programs
from stepstore.local.process import HOST, ServerProcess, free_ports, listening
from stepstore.local.servers import unprivileged


def write_certificate(path):
    """A self-signed certificate for localhost. Returns its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
    ).add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


class TlsPostgres(ServerProcess):
    """Accepts only TLS over TCP, and also has a socket. Tests may restart it."""

    PASSWORD = "hunter2 @/?#%:+é"
    stop_signal = signal.SIGINT

    def __init__(self, home):
        super().__init__(home, "tls-postgres")
        self.folder = home / "tls"
        self.certificate = self.folder / "server.crt"
        (self.port,) = free_ports([0])
        self.login = f"app:{quote(self.PASSWORD, safe='')}"
        self.url = f"postgresql://{self.login}@{HOST}:{self.port}/postgres"
        self._binaries = programs.install(programs.POSTGRES)

    def launch(self):
        if not self.folder.exists():
            self._create()
        settings = {
            "ssl": "on",
            "ssl_cert_file": self.certificate,
            "ssl_key_file": self.folder / "server.key",
            "hba_file": self.folder / "hba.conf",
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": self.folder,
        }
        ready = [self._binaries / "pg_isready", "-q", "-h", HOST, "-p", str(self.port), "-U", "app"]
        self.start(
            [self._binaries / "postgres", "-D", self.folder / "data"]
            + [f"--{name}={value}" for name, value in settings.items()],
            lambda: subprocess.run(ready).returncode == 0,
            **unprivileged(),
        )

    def _create(self):
        self.folder.mkdir()
        (self.folder / "server.key").write_bytes(write_certificate(self.certificate))
        (self.folder / "server.key").chmod(0o600)
        (self.folder / "password").write_text(self.PASSWORD, encoding="utf-8")
        (self.folder / "hba.conf").write_text(
            f"local all all scram-sha-256\nhostssl all all {HOST}/32 scram-sha-256\n"
        )
        if owner := unprivileged():
            for path in (self.folder, *self.folder.iterdir()):
                os.chown(path, owner["user"], owner["group"])
        options = "-D data -U app --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [self._binaries / "initdb", *options.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **owner,
        )


class PgBouncer(ServerProcess):
    """In transaction mode, handing out its few server connections in turn."""

    def __init__(self, home):
        super().__init__(home, "pgbouncer")
        self._home = home

    def launch(self, database_url):
        url, (port,) = urlsplit(database_url), free_ports([0])
        users, config = self._home / "users.txt", self._home / "pgbouncer.ini"
        users.write_text(f'"{url.username}" "{url.password}"\n')
        config.write_text(
            f"[databases]\n* = host={HOST} port={url.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        for path in (users, config):
            path.chmod(0o644)
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "Run tests/install-system-packages."
        self.start([program, config], lambda: listening(port), **unprivileged())
        return database_url.replace(f":{url.port}/", f":{port}/")
