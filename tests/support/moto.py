"""A moto server on loopback, for what MinIO lacks: cold storage classes and thawing."""

import contextlib
import http.client
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from tests.support.minio import Minio, free_port
from tests.support.programs import unavailable


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    """Used as the `minio` fixture is. It thaws an object as soon as it is asked to."""
    if not (find_spec("moto") and find_spec("flask")):
        unavailable("moto[server] is not installed")
    folder = tmp_path_factory.mktemp("moto")
    environment = {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    for _ in range(3):  # another process may take the port first
        port = free_port()
        server = Minio(f"http://127.0.0.1:{port}")
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with (folder / "log").open("ab") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                if _answers(server):
                    yield server
                    return
                time.sleep(0.05)
        finally:
            process.kill()
            process.wait()
    pytest.fail(f"moto did not start:\n{(folder / 'log').read_text()}")


def _answers(server):
    with contextlib.suppress(OSError, http.client.HTTPException):
        return server.request("GET", "/")[0] == 200
    return False


@pytest.fixture
def moto_location(moto, monkeypatch, isolated_environment):
    """s3://bucket/prefix in a new bucket, with the AWS settings to reach it."""
    moto.configure(monkeypatch)
    return f"s3://{moto.make_bucket()}/prefix"
