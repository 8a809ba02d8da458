"""A throwaway Ceph cluster on loopback, for tests and benchmarks. It needs no root and no pytest.

    with run_ceph(folder, size=20 << 30) as ceph:
        ceph.rbd("create", "--size", "1T", "rbd/disk")
        subprocess.run(["blockhaul", "backup", "rbd:rbd/disk"], env=ceph.environment())

It has one monitor, one OSD, cephx and a pool named "rbd". Debian: ceph-mon ceph-osd ceph-common.
"""

import contextlib
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from pathlib import Path

PROGRAMS = ("ceph", "ceph-authtool", "ceph-mon", "ceph-osd", "monmaptool", "rbd")

_CONF = """\
[global]
fsid = {fsid}
mon_host = [v2:127.0.0.1:{port}]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
keyring = {folder}/keyring
run_dir = {folder}/run
crash_dir = {folder}/run
admin_socket =
osd_pool_default_size = 1
osd_pool_default_pg_num = 8
osd_pool_default_pgp_num = 8
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
# Six pings to a watch's time-out, as by default. A live client whose watch lapses is blocklisted
# by the next one that wants its lock.
objecter_tick_interval = {ping}

[mon]
public_addr = v2:127.0.0.1:{port}
mon_data = {folder}/mon
mon_data_avail_crit = 1
log_file = {folder}/mon.log
mon_cluster_log_file = {folder}/cluster.log
# Commit map changes at once: snapshots and new pools wait for them.
paxos_propose_interval = 0.02
paxos_min_wait = 0.01

[osd]
osd_data = {folder}/osd
log_file = {folder}/osd.log
bluestore_block_size = {size}
osd_memory_target = 1073741824
osd_client_watch_timeout = {watch_timeout}
# The default scheduler of newer releases benchmarks the disk at its start.
osd_op_queue = wpq
"""


class Ceph:
    def __init__(self, folder, stack):
        self.folder = folder
        self.conf = folder / "ceph.conf"
        self._stack = stack
        self._daemons = {}
        self._client = None
        self._lock = threading.Lock()

    def environment(self):
        """This process's, with this cluster in place of any other."""
        others = {name: value for name, value in os.environ.items() if not name.startswith("CEPH_")}
        return {**others, "CEPH_CONF": str(self.conf)}

    def run(self, *command, timeout=120):
        """One of Ceph's programs. Returns its output."""
        argv = list(map(str, command))
        done = subprocess.run(
            argv, env=self.environment(), capture_output=True, text=True, timeout=timeout
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(argv)} failed; see {self.folder}\n{done.stderr}")
        return done.stdout

    def rbd(self, *arguments, timeout=120):
        return self.run("rbd", *arguments, timeout=timeout)

    def call(self, path, method, *arguments, **options):
        """A method of Ceph's own Python binding, far quicker than a program.

        For POOL/[NAMESPACE/]IMAGE it is one of `rbd.Image`, for POOL/[NAMESPACE/] one of
        `rbd.RBD`, and for "" one of `rados.Rados`. ceph_client.py adds a few.
        """
        with self._lock:
            if self._client is None:
                # The binding is installed for the Python that runs `ceph`, which may not be ours.
                python = Path(shutil.which("ceph")).read_text().partition("\n")[0][2:].split()
                script = Path(__file__).with_name("ceph_client.py")
                self._client = self._start(
                    [*python, "-I", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
                )
            pickle.dump((path, method, arguments, options), self._client.stdin)
            self._client.stdin.flush()
            error, result = pickle.load(self._client.stdout)
        if error:
            raise RuntimeError(f"{method} of {path}: {error}")
        return result

    def ask_monitor(self, prefix, **arguments):
        command = json.dumps({"prefix": prefix, **arguments})
        status, output, message = self.call("", "mon_command", command, b"")
        if status:
            raise RuntimeError(f"{prefix}: {message}")
        return output.decode()

    @contextlib.contextmanager
    def stalled(self, daemon):
        """ "mon" or "osd" keeps its connections, and answers nothing."""
        self._daemons[daemon].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemons[daemon].send_signal(signal.SIGCONT)

    def start_daemon(self, daemon, name):
        with (self.folder / f"{daemon}.out").open("wb") as log:
            command = [f"ceph-{daemon}", "-f", "-i", name]
            self._daemons[daemon] = self._start(command, stdout=log, stderr=log)

    def _start(self, command, **streams):
        process = subprocess.Popen(command, env=self.environment(), **streams)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)  # the data is disposable
        return process


@contextlib.contextmanager
def run_ceph(folder, size=20 << 30, *, watch_timeout=30):
    """`size` is the OSD's, in a sparse file. The data is deleted at the end, and the logs stay."""
    folder = Path(folder).resolve()
    with contextlib.ExitStack() as stack:
        for name in ("mon", "osd", "run"):
            (folder / name).mkdir(parents=True)
            stack.callback(shutil.rmtree, folder / name)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        ceph, fsid, osd_id = Ceph(folder, stack), uuid.uuid4(), str(uuid.uuid4())
        watches = {"watch_timeout": watch_timeout, "ping": watch_timeout / 6}
        ceph.conf.write_text(
            _CONF.format(fsid=fsid, port=port, folder=folder, size=size, **watches)
        )
        keyring, monmap = folder / "keyring", folder / "monmap"
        keyring.touch(0o600)
        for user in ("mon.", "client.admin", "osd.0"):
            rights = ["--cap", "mon", "allow *", "--cap", "osd", "allow *"]
            ceph.run("ceph-authtool", keyring, "--gen-key", "--name", user, *rights)
        address = f"[v2:127.0.0.1:{port}]"
        ceph.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", address, monmap)
        ceph.run("ceph-mon", "-i", "a", "--mkfs", "--monmap", monmap, "--keyring", keyring)
        ceph.start_daemon("mon", "a")
        ceph.ask_monitor("osd new", uuid=osd_id)
        ceph.run("ceph-osd", "-i", "0", "--mkfs", "--osd-uuid", osd_id)
        ceph.start_daemon("osd", "0")
        ceph.call("", "create_pool", "rbd")
        ceph.rbd("pool", "init", "rbd")  # a write, so it waits for the OSD
        yield ceph
