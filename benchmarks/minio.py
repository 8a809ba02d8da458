"""A throwaway MinIO server on loopback, with one bucket. It counts the requests itself."""

import contextlib
import functools
import http.client
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import botocore.config
import botocore.session

from benchmarks.measure import BenchmarkError, UnavailableError, environment

BUCKET = "benchmark"
REGION = "us-east-1"
ACCESS_KEY = "benchmark"


@dataclass(frozen=True)
class Minio:
    port: int
    secret_key: str

    def requests(self) -> int:
        # Version 2 of the metrics is cached for seconds. This one is current.
        lines = self._get("/minio/metrics/v3/api/requests").splitlines()
        totals = (line for line in lines if line.startswith("minio_api_requests_total{"))
        count = sum(int(float(line.split()[-1])) for line in totals)
        if not count:  # making the bucket was one
            raise BenchmarkError("this MinIO does not count requests; use a release from 2025 on")
        return count

    def stored(self) -> int:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        return sum(item["Size"] for page in pages for item in page.get("Contents", []))

    def ready(self) -> bool:
        try:
            self._get("/minio/health/cluster")
        except OSError:
            return False
        return True

    @functools.cached_property
    def client(self) -> Any:
        return botocore.session.Session().create_client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=self.secret_key,
            config=botocore.config.Config(proxies={}, defaults_mode="legacy"),
        )

    def _get(self, path: str) -> str:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"MinIO answered {response.status} for {path}")
            return response.read().decode()


@contextlib.contextmanager
def serve(data: Path, *flags: str) -> Iterator[Minio]:
    if not shutil.which("minio"):
        raise UnavailableError("minio is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Minio(free.getsockname()[1], secrets.token_hex(16))
    settings = {
        "HOME": str(data.parent),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": server.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_PROMETHEUS_AUTH_TYPE": "public",
    }
    log = data.with_name("minio.log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["minio", "server", "--quiet", *flags, "--address", f"127.0.0.1:{server.port}", data],
            env=environment(settings),
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 60
        while not server.ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"MinIO did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)
        with contextlib.closing(server.client):
            server.client.create_bucket(Bucket=BUCKET)
            yield server
    finally:
        process.kill()
        process.wait()
