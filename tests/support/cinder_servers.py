"""What Cinder stands on: a throwaway RabbitMQ with its epmd, on loopback, and a MariaDB.

Debian: rabbitmq-server mariadb-server-core. SQLite will not do, since it fails one of two writers.
"""

import contextlib
import getpass
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pymysql

# The one on PATH changes to the system's user and directories.
RABBITMQ = "/usr/lib/rabbitmq/bin/rabbitmq-server"
MARIADB = "/usr/sbin/mariadbd"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def start_group(stack, command, log, **options):
    """A process and all that it forks, until `stack` closes."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    stack.callback(kill_group, process)
    return process


def kill_group(process):
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Rabbit:
    """It is starting when this returns. `is_up` says when it is done."""

    def __init__(self, folder: Path, stack, wait_for):
        folder.mkdir()
        self.port, epmd, distribution = free_ports(3)
        password = secrets.token_hex(12)
        self.url = f"rabbit://cinder:{password}@127.0.0.1:{self.port}/"
        (folder / "plugins").write_text("[].\n")
        (folder / "env.conf").touch()
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"default_user = cinder\ndefault_pass = {password}\ndisk_free_limit.absolute = 1MB\n"
        )
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd),
            "RABBITMQ_NODENAME": "rig@localhost",
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            # An idle Erlang scheduler spins, unless told not to.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        start_group(stack, ["epmd"], folder / "epmd.out", env=environment)
        wait_for("epmd", lambda: listens(epmd))  # or RabbitMQ starts one that outlives it
        self._log = folder / "out"
        self._process = start_group(stack, [RABBITMQ], self._log, env=environment, cwd=folder)

    def is_up(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"RabbitMQ ended:\n{self._log.read_text()[-2000:]}")
        return listens(self.port)


class Database:
    def __init__(self, folder: Path, stack, wait_for):
        (folder / "cinder").mkdir(parents=True)
        # A socket's path must be short.
        self._socket = Path(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        self.url = f"mysql+pymysql://root@localhost/cinder?charset=utf8&unix_socket={self._socket}"
        options = [f"--datadir={folder}", f"--socket={self._socket}", f"--user={getpass.getuser()}"]
        options += ["--skip-networking", "--skip-grant-tables", "--character-set-server=utf8"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        options += ["--innodb-log-file-size=8M", "--innodb-file-per-table=0"]
        start_group(stack, [MARIADB, "--no-defaults", *options], folder / "out")
        wait_for("MariaDB", self._socket.exists)

    def sql(self, query, *values):
        connection = pymysql.connect(
            unix_socket=str(self._socket), user="root", database="cinder", autocommit=True
        )
        with connection, connection.cursor() as cursor:
            cursor.execute(query, values)
            return cursor.fetchall()
