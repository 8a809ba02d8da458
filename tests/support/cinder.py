"""Real Cinder services on RabbitMQ, Ceph and MariaDB, for tests and benchmarks.

    with run_cinder(folder, python) as cinder:
        cinder.start_backup(S3_DRIVER, s3_options(endpoint, bucket, key, secret))
        api = cinder.api("a-project")
        api.backup(api.volume())

`python` is that of an environment made by `pip install '.[cinder]' boto3 pymysql`. The
volume types are "rbd" and, with `files`, "file": Cinder's NFS driver on a plain directory.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support import ceph
from tests.support.cinder_api import Api, wait_for
from tests.support.cinder_servers import (
    MARIADB,
    RABBITMQ,
    Database,
    Rabbit,
    free_ports,
    kill_group,
    listens,
    start_group,
)

PROGRAMS = (*ceph.PROGRAMS, "epmd", RABBITMQ, MARIADB, "qemu-img")
BLOCKHAUL = "blockhaul.cinder.BlockhaulBackupDriver"
S3_DRIVER = "cinder.backup.drivers.s3.S3BackupDriver"
POSIX_DRIVER = "cinder.backup.drivers.posix.PosixBackupDriver"
CEPH_DRIVER = "cinder.backup.drivers.ceph.CephBackupDriver"
REPORT_INTERVAL = 2

_MIB = 1 << 20
_CONF = """\
[DEFAULT]
host = rig
my_ip = 127.0.0.1
auth_strategy = noauth
transport_url = {transport}
api_paste_config = {venv}/etc/cinder/api-paste.ini
resource_query_filters_file = {venv}/etc/cinder/resource_filters.json
osapi_volume_listen = 127.0.0.1
osapi_volume_listen_port = {port}
osapi_volume_workers = 1
state_path = {folder}/state
enabled_backends = {backends}
default_volume_type = rbd
scheduler_default_filters = AvailabilityZoneFilter,CapabilitiesFilter
scheduler_driver_init_wait_time = 1
report_interval = {report_interval}
periodic_fuzzy_delay = 0
service_down_time = 600
default_log_levels = amqp=WARN,stevedore=WARN,cinder.scheduler.host_manager=DEBUG
quota_volumes = -1
quota_gigabytes = -1
quota_snapshots = -1
quota_backups = -1
quota_backup_gigabytes = -1
backup_ceph_conf = {ceph_conf}
backup_ceph_user = admin
backup_ceph_pool = backups

[database]
connection = {database}

[oslo_concurrency]
lock_path = {folder}/locks

[oslo_messaging_notifications]
driver = log

[key_manager]
backend = cinder.keymgr.conf_key_mgr.ConfKeyManager
fixed_key = {fixed_key}

[rbd]
volume_driver = cinder.volume.drivers.rbd.RBDDriver
volume_backend_name = rbd
rbd_pool = rbd
rbd_user = admin
rbd_ceph_conf = {ceph_conf}

[file]
volume_driver = cinder.volume.drivers.nfs.NfsDriver
volume_backend_name = file
nas_host = 127.0.0.1
nas_share_path = /share
nfs_mount_point_base = {folder}/shares
nas_secure_file_operations = true
nas_secure_file_permissions = true
"""


def s3_options(endpoint, bucket, access_key, secret_key):
    """Those of Cinder's S3 driver."""
    return {
        "backup_s3_endpoint_url": endpoint,
        "backup_s3_store_bucket": bucket,
        "backup_s3_store_access_key": access_key,
        "backup_s3_store_secret_key": secret_key,
    }


class Cinder:
    def __init__(self, folder, python, cluster, database, stack):
        self.folder = folder
        self.ceph = cluster
        self.sql = database.sql
        self.key_file = folder / "state/blockhaul.key"
        self.port = free_ports(1)[0]
        self.backup_service = None
        self._python = python
        self._stack = stack
        self._processes = {}

    def api(self, project, patience=120):
        return Api(self.port, project, patience)

    def environment(self):
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "tmp"),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "LANG": "C.UTF-8",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "EVENTLET_NO_GREENDNS": "yes",
            "CEPH_BINDINGS": str(self.folder / "bindings"),
            "CEPH_ARGS": f"--keyring {self.ceph.folder}/keyring",
        }

    def command(self, program, *arguments):
        launcher = Path(__file__).with_name("cinder_launch.py")
        names = ["cinder.conf", *["backup.conf"] * (program != "manage" and self._has_backup)]
        files = [f"--config-file={self.folder / name}" for name in names]
        return [self._python, "-P", launcher, program, *files, *arguments]

    @property
    def _has_backup(self):
        return (self.folder / "backup.conf").exists()

    def run(self, program, *arguments):
        command = self.command(program, *arguments)
        return subprocess.run(command, env=self.environment(), capture_output=True, text=True)

    def start(self, program, **variables):
        log, environment = self.folder / f"{program}.log", self.environment() | variables
        process = start_group(self._stack, self.command(program), log, env=environment)
        self._processes[program] = process
        return process

    def log(self, program="backup"):
        return (self.folder / f"{program}.log").read_text(errors="replace")

    def wait_for(self, what, condition):
        def check():
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"cinder-{name} ended:\n{self.log(name)[-3000:]}")
            return condition()

        return wait_for(what, check, 240)

    def heartbeats(self):
        found = self.sql("select report_count from services where `binary` = 'cinder-backup'")
        return found[0][0] if found else 0

    def configure_backup(self, driver, options=(), **own):
        """`options` go to [DEFAULT], and the keywords to [blockhaul]."""
        sections = {"DEFAULT": {"backup_driver": driver, **dict(options)}, "blockhaul": own}
        (self.folder / "backup.conf").write_text(
            "".join(
                f"[{section}]\n" + "".join(f"{name} = {value}\n" for name, value in values.items())
                for section, values in sections.items()
            )
        )

    def start_backup(self, driver, options=(), *, native_threads=False, **own):
        """In place of any that runs, which is killed."""
        if self.backup_service:
            kill_group(self._processes.pop("backup"))
        self.configure_backup(driver, options, **own)
        heard, beats = len(self.log("scheduler")), self.heartbeats()
        self.backup_service = self.start(
            "backup",
            OS_CINDER_DISABLE_EVENTLET_PATCHING=str(native_threads),
            IS_OLD_DRIVER=str(driver != BLOCKHAUL),
        )
        start = len(self.log())

        def is_scheduled_to():
            if "Fixed interval looping call" in (log := self.log()[start:]):
                raise RuntimeError(f"the set-up check failed:\n{log[-3000:]}")
            return re.search("backup service update.*state': True", self.log("scheduler")[heard:])

        self.wait_for("cinder-backup", is_scheduled_to)
        if not beats:  # it has told the scheduler before its queue exists
            self.wait_for("cinder-backup's first heartbeat", self.heartbeats)

    def engine_pid(self):
        return int(re.findall(r"blockhaul's engine is process (\d+)", self.log())[-1])

    def write(self, volume, offset, data):
        """As a guest would."""
        if path := self.file_of(volume):
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(data)
        else:
            self.ceph.call(f"rbd/volume-{volume}", "write", data, offset)

    def content(self, volume):
        """The size, and the SHA-1 of each MiB that is not all zeros."""
        if path := self.file_of(volume):
            return file_content(path)
        return self.ceph.call(f"rbd/volume-{volume}", "content")

    def rbd_snapshots(self, volume):
        return [each["name"] for each in self.ceph.call(f"rbd/volume-{volume}", "list_snaps")]

    def file_of(self, volume):
        return next(self.folder.glob(f"shares/*/volume-{volume}"), None)


def file_content(path):
    zeros, found = bytes(_MIB), {}
    with open(path, "rb", buffering=0) as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        with contextlib.suppress(OSError):  # there is no more data
            while offset < size:
                offset = os.lseek(file.fileno(), offset, os.SEEK_DATA) // _MIB * _MIB
                if not zeros.startswith(block := os.pread(file.fileno(), _MIB, offset)):
                    found[offset] = hashlib.sha1(block).hexdigest()
                offset += _MIB
    return size, found


def _link_bindings(folder):
    """They are not on PyPI, so those that Ceph's own `ceph` uses are taken."""
    python = Path(shutil.which("ceph")).read_text().partition("\n")[0][2:].split()
    script = "import rados, rbd; print(rados.__file__, rbd.__file__)"
    folder.mkdir()
    for path in subprocess.check_output([*python, "-I", "-c", script], text=True).split():
        (folder / Path(path).name).symlink_to(path)


@contextlib.contextmanager
def run_cinder(folder, python, *, osd_size=20 << 30, files=False):
    """All but cinder-backup, which `start_backup` starts."""
    folder = Path(folder).resolve()
    for name in ("state", "tmp"):
        (folder / name).mkdir(parents=True)
    _link_bindings(folder / "bindings")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder / "shares", ignore_errors=True)
        rabbit = Rabbit(folder / "rabbit", stack, wait_for)
        database = Database(folder / "database", stack, wait_for)
        cluster = stack.enter_context(ceph.run_ceph(folder / "ceph", osd_size, watch_timeout=5))
        cinder, kinds = Cinder(folder, python, cluster, database, stack), ["rbd", *["file"] * files]
        (folder / "cinder.conf").write_text(
            _CONF.format(
                folder=folder,
                venv=Path(python).parent.parent,
                database=database.url,
                transport=rabbit.url,
                port=cinder.port,
                backends=",".join(kinds),
                report_interval=REPORT_INTERVAL,
                ceph_conf=cluster.conf,
                fixed_key=secrets.token_hex(32),
            )
        )
        if (synced := cinder.run("manage", "db", "sync")).returncode:
            raise RuntimeError(f"cinder-manage failed:\n{synced.stdout}{synced.stderr}")
        cluster.call("", "create_pool", "backups")
        wait_for("RabbitMQ", rabbit.is_up, 240)
        for program in ("scheduler", "api", "volume"):
            cinder.start(program)
        cinder.wait_for("cinder-api", lambda: listens(cinder.port))
        api = cinder.api("admin")
        for kind in kinds:
            specs = {"volume_backend_name": kind}
            api.call("POST", "types", {"volume_type": {"name": kind, "extra_specs": specs}})
        # A call that is made before the scheduler listens is lost.
        cinder.wait_for("the scheduler", lambda: "service update" in cinder.log("scheduler"))
        pools = "scheduler-stats/get_pools"
        cinder.wait_for("the back ends", lambda: len(api.call("GET", pools)["pools"]) == len(kinds))
        yield cinder
