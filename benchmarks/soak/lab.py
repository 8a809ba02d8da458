"""The servers. Of each kind of blockhaul's, one is steady and one is the victim of the kills.

A steady process depends on the victims of the other kinds, so that it meets their deaths.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.soak.run import PATIENCE, SoakError
from benchmarks.soak.services import Service, page, spare_port
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.records import NewEnrolments
from tests.support import minio
from tests.support.ceph import run_ceph
from tests.support.gateway import BUCKET, secret_of, write_tenants
from tests.support.postgres import running_postgres

STEADY, VICTIM = SIDES = "steady", "victim"
OTHER = {STEADY: VICTIM, VICTIM: STEADY}
BLOCKHAUL = (sys.executable, "-m", "blockhaul")
PREFIX = "soak"
LOCATION = f"s3://{BUCKET}/{PREFIX}"

_ROLES = {"spoke": "maintain", "operator": "maintain", "pruner": "maintain", "export": "read"}
_SPOKE_FILE = """
hub = {hubs}
token-file = "token"
state = "state"
jobs = 4
discover-every = "1m"
metrics-listen = {metrics}

[repositories.main]
location = "{location}"
known-as = "{location}"
key-file = "../key"
least-grace = "0"

[[targets]]
match = "restored/*"

[commands]
before = '''
while [ -e "../times/$BLOCKHAUL_NAME.hold" ]; do sleep 0.2; done
date +%s.%N >> "../times/$BLOCKHAUL_NAME"'''
after = 'date +%s.%N >> "../times/$BLOCKHAUL_NAME"'
"""


class Lab:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.temporary, self.times = folder / "tmp", folder / "times"
        for each in (self.temporary, self.times, folder / "home"):
            each.mkdir()
        self.services: dict[str, Service] = {}
        self._ports = {
            f"{kind}-{side}": spare_port() for kind in ("gateway", "hub", "spoke") for side in SIDES
        }
        self.ceph = stack.enter_context(run_ceph(folder / "ceph", 4 << 30))
        self._start_minio()
        self._start_gateways()
        self._start_hubs()
        self.command("init")

    def environment(self, tenant: str | None = None, gateway: str = STEADY) -> dict[str, str]:
        """With no tenant, it leads straight to MinIO."""
        endpoint, keys = self.minio.endpoint, (minio.ACCESS_KEY, minio.SECRET_KEY)
        if tenant:
            endpoint, keys = self._url(f"gateway-{gateway}"), (tenant, secret_of(tenant))
        return {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(self.folder / "home"),
            "TMPDIR": str(self.temporary),
            "BLOCKHAUL_SCRATCH_DIR": str(self.temporary),
            "CEPH_CONF": str(self.ceph.conf),
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": keys[0],
            "AWS_SECRET_ACCESS_KEY": keys[1],
            "AWS_REGION": minio.REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def argv(self, *arguments: object) -> list[str]:
        options = ("-r", LOCATION, "--key-file", self.folder / "key", "--json")
        return list(map(str, (*BLOCKHAUL, *arguments, *options)))

    def attempt(self, *arguments: object, tenant: str | None = None) -> subprocess.CompletedProcess:
        return subprocess.run(
            self.argv(*arguments),
            env=self.environment(tenant),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def command(self, *arguments: object) -> Any:
        """The JSON of a command that must succeed."""
        done = self.attempt(*arguments)
        if done.returncode:
            raise SoakError(f"{arguments[0]} exited {done.returncode}: {done.stderr}")
        return json.loads(done.stdout)

    def add(
        self,
        name: str,
        command: Sequence[object],
        environment: dict[str, str],
        is_ready: Callable[[], object],
    ) -> Service:
        service = self.services[name] = Service(self.folder / name, command, environment, is_ready)
        self.stack.callback(service.close)
        return service

    def start_spoke(self, side: str, sources: dict[str, str]) -> None:
        """`sources` are by their names."""
        name = f"spoke-{side}"
        port, command = self._ports[name], [*BLOCKHAUL, "spoke", "--config", "spoke.toml"]
        environment = self.environment("spoke", OTHER[side])
        spoke = self.add(name, command, environment, lambda: page(port, "/metrics"))
        hubs = [self._url(f"hub-{each}") for each in {VICTIM: side, side: side}]
        text = _SPOKE_FILE.format(hubs=json.dumps(hubs), metrics=port, location=LOCATION)
        for short, source in sources.items():
            text += f'[[sources]]\nname = "{short}"\nmatch = {json.dumps(source)}\n'
        enrolled = self.hub.call("create-enrolments", request=NewEnrolments(name=side))
        _write_private(spoke.folder / "spoke.toml", text)
        _write_private(spoke.folder / "token", enrolled.items[0].secret)
        (spoke.folder / "restored").mkdir()
        spoke.start()

    def is_working(self, side: str) -> bool:
        """Whether that spoke runs a job."""
        metrics = page(self._ports[f"spoke-{side}"], "/metrics") or ""
        return bool(re.search(r"^blockhaul_spoke_jobs_running [1-9]", metrics, re.MULTILINE))

    def access_log(self, side: str) -> Path:
        return self.folder / f"gateway-{side}" / "access.log"

    def objects(self, folder: str) -> list[str]:
        """As MinIO itself lists them."""
        pages = self.minio.client().get_paginator("list_objects_v2")
        listed = pages.paginate(Bucket=BUCKET, Prefix=f"{PREFIX}/{folder}")
        return [each["Key"] for found in listed for each in found.get("Contents", [])]

    def _url(self, name: str) -> str:
        return f"http://127.0.0.1:{self._ports[name]}"

    def _start_minio(self) -> None:
        port, folder = spare_port(), self.folder / "minio"
        self.minio = minio.Minio(f"http://127.0.0.1:{port}")
        self.stack.callback(shutil.rmtree, folder / "data", ignore_errors=True)
        command = [shutil.which("minio"), "server", "--address", f"127.0.0.1:{port}", "data"]
        environment = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": minio.ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": minio.SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # no large buffers ahead of need
        }

        def is_ready() -> bool:
            return page(port, "/minio/health/cluster") is not None

        self.add("minio", command, environment, is_ready).start()
        self.minio.make_bucket(BUCKET)

    def _start_gateways(self) -> None:
        tenants = self.folder / "tenants.toml"
        write_tenants(tenants, {name: {"prefix": PREFIX, "role": r} for name, r in _ROLES.items()})
        for side in SIDES:
            port = self._ports[name := f"gateway-{side}"]
            command = [*BLOCKHAUL, "gateway", f"s3://{BUCKET}", "--tenants", tenants]
            command += ["--listen", port, "--access-log", self.access_log(side)]
            self.add(name, command, self.environment(), _answers(port, "/healthz")).start()

    def _start_hubs(self) -> None:
        database = self.stack.enter_context(running_postgres(self.folder))
        token, token_file = secrets.token_urlsafe(32), self.folder / "admin-token"
        _write_private(token_file, token)
        for side in SIDES:
            port = self._ports[name := f"hub-{side}"]
            command = [*BLOCKHAUL, "hub", "--listen", port, "--database", database.url]
            command += ["--admin-token-file", token_file]
            self.add(name, command, self.environment(), _answers(port, "/readyz")).start()
        self.hub = HubClient(self._url(f"hub-{STEADY}"), token)


@contextlib.contextmanager
def running_lab(folder: Path) -> Iterator[Lab]:
    with contextlib.ExitStack() as stack:
        yield Lab(folder, stack)


def _answers(port: int, path: str) -> Callable[[], bool]:
    return lambda: page(port, path) is not None


def _write_private(path: Path, text: str) -> None:
    path.touch(0o600)
    path.write_text(text)
