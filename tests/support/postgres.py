"""A real PostgreSQL server for tests, on loopback."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.minio import free_port
from tests.support.programs import unavailable

USER = "blockhaul"


class Postgres:
    """With a `password` it asks for that. Without `durable` it never waits for the disk."""

    def __init__(self, folder, password=None, durable=False):
        found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))]
        if not any(found):
            unavailable("PostgreSQL is not installed")
        self._programs = Path(next(filter(None, found))).resolve().parent
        self._folder, self._durable, self.password = Path(folder), durable, password
        self._as = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # it refuses root
        self.port, self.process = free_port(), None
        self.url = self.url_of("postgres")
        (self._folder / "password").write_text(password or "unused")
        if self._as:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = f"--no-sync --no-locale -E UTF8 -U {USER} --pwfile {self._folder}/password"
        method = "scram-sha-256" if password else "trust"
        command = [self._programs / "initdb", *options.split(), "-A", method, self._folder / "data"]
        subprocess.run(command, check=True, capture_output=True, **self._as)

    def url_of(self, database):
        return f"postgresql://{USER}@127.0.0.1:{self.port}/{database}"

    def connect(self, url=None):
        import psycopg

        return psycopg.connect(url or self.url, password=self.password, autocommit=True)

    def new_database(self):
        name = f"test_{os.urandom(6).hex()}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url_of(name)

    def start(self):
        import psycopg

        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += [f"fsync={self._durable}", "dynamic_shared_memory_type=mmap"]
        command = [self._programs / "postgres", "-D", self._folder / "data"]
        with open(self._folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*command, *(f"--{each}" for each in settings)], stdout=log, stderr=log, **self._as
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError), self.connect():
                return
            time.sleep(0.05)
        raise AssertionError(f"PostgreSQL did not start:\n{self.log()}")

    def stop(self):
        """As in a crash: the next start recovers from the log."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return (self._folder / "log").read_text()


@contextlib.contextmanager
def running_postgres(parent=None, *, password=None, durable=False):
    """Its files go in `parent`, if the user nobody can reach that, or else in the temporary one."""
    ancestors = [Path(parent).resolve(), *Path(parent).resolve().parents] if parent else []
    reachable = os.geteuid() != 0 or all(each.stat().st_mode & 0o001 for each in ancestors)
    with tempfile.TemporaryDirectory(
        prefix="postgres", dir=parent if reachable else None
    ) as folder:
        server = Postgres(folder, password, durable)
        try:
            server.start()
            yield server
        finally:
            server.stop()
