"""One stack for all tests. It starts on Cinder's own drivers, which leave backups behind, and is
then switched by changing `backup_driver` alone."""

import contextlib
import itertools
import os
import threading
from dataclasses import dataclass

import pytest

from tests.support.cinder import (
    BLOCKHAUL,
    CEPH_DRIVER,
    PROGRAMS,
    S3_DRIVER,
    run_cinder,
    s3_options,
)
from tests.support.cinder_api import wait_for
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.programs import require, unavailable
from tests.support.s3_proxy import S3Proxy
from tests.support.volumes import noise

MIB = 1 << 20
_PROJECTS = itertools.count()


@dataclass
class Chain:
    """A full and an incremental backup of an old driver, and what each must restore to."""

    volume: str
    backups: list
    contents: list


class Cloud:
    def __init__(self, cinder, minio, proxy):
        self.cinder = cinder
        self.proxy = proxy
        self.bucket = minio.make_bucket()
        self.options = s3_options(proxy.endpoint, self.bucket, ACCESS_KEY, SECRET_KEY)
        self.old = {}
        self._s3 = minio.client()

    def switch(self, **more):
        self.cinder.start_backup(
            BLOCKHAUL,
            {**self.options, "backup_timer_interval": 1},
            retry_for="2s",
            imported_driver=S3_DRIVER,
            **more,
        )

    def objects(self, prefix):
        listed = self._s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return {each["Key"]: each["Size"] for each in listed.get("Contents", [])}

    def stored(self, api):
        return sum(self.objects(f"blockhaul/projects/{api.project}/data/").values())

    def wait_until_empty(self, api):
        areas = [f"blockhaul/projects/{api.project}/{it}/" for it in ("data", "meta", "snapshots")]
        wait_for("the prune", lambda: not any(map(self.objects, areas)))

    @contextlib.contextmanager
    def holding(self, method, after=0):
        """Requests for data, but for the first few, wait until the end. Gives a wait for one."""
        seen, is_held, is_free = itertools.count(), threading.Event(), threading.Event()

        def hook(request):
            if request.method == method and "/data/" in request.path and next(seen) >= after:
                is_held.set()
                is_free.wait(120)

        self.proxy.hook = hook
        try:
            yield lambda: wait_for(f"a {method} of data", is_held.is_set)
        finally:
            self.proxy.hook = None
            is_free.set()

    def leave_old_backups(self, name, driver):
        cinder, api = self.cinder, self.cinder.api(f"old-{name}")
        cinder.start_backup(driver, self.options)
        volumes = [api.start("volume", size=1, metadata={"from": name}) for _ in range(2)]
        chains = self.old[name] = [Chain(api.expect("volume", it)["id"], [], []) for it in volumes]
        for step in range(2):
            for seed, chain in enumerate(chains):
                # The drivers read every byte, so they are spared most of the least volume.
                cinder.ceph.call(f"rbd/volume-{chain.volume}", "resize", 16 * MIB)
                cinder.write(chain.volume, (1 + step) * MIB, noise(2 * MIB, 10 * seed + step))
                chain.contents.append(cinder.content(chain.volume)[1])
                fields = {"volume_id": chain.volume, "incremental": bool(step)}
                chain.backups.append(api.start("backup", **fields))
            for chain in chains:
                api.expect("backup", chain.backups[-1])


@pytest.fixture(scope="package")
def cinder_python():
    if not (python := os.environ.get("CINDER_PYTHON")):
        unavailable("CINDER_PYTHON names no Python with Cinder and blockhaul; see docs/tested.md")
    return python


@pytest.fixture(scope="package")
def running_cloud(cinder_python, minio, tmp_path_factory):
    require(*PROGRAMS)
    with (
        S3Proxy(minio.endpoint) as proxy,
        run_cinder(tmp_path_factory.mktemp("cinder"), cinder_python, files=True) as cinder,
    ):
        cloud = Cloud(cinder, minio, proxy)
        cloud.leave_old_backups("s3", S3_DRIVER)
        cloud.leave_old_backups("ceph", CEPH_DRIVER)
        cloud.switch()
        yield cloud


@pytest.fixture
def cloud(running_cloud):
    yield running_cloud
    running_cloud.proxy.hook = None


@pytest.fixture
def cinder(cloud):
    return cloud.cinder


@pytest.fixture
def api(cinder):
    """Of a new project, and so of a new repository."""
    return cinder.api(f"project{next(_PROJECTS)}")
