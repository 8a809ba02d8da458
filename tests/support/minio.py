"""A real MinIO server for tests, on loopback, and fixtures that give each test its own bucket."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.programs import require

ACCESS_KEY = "blockhaul-test"
SECRET_KEY = "blockhaul-test-secret"
REGION = "us-east-1"


@dataclass(frozen=True)
class Minio:
    endpoint: str
    ca_bundle: Path | None = None
    region: str = REGION

    def request(self, method, path, body=b""):
        """A signed request that shares no code with the store. Returns (status, body)."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest(method, self.endpoint + path, data=body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", self.region).add_auth(request)
        address = urlsplit(self.endpoint).netloc
        if self.ca_bundle:
            context = ssl.create_default_context(cafile=self.ca_bundle)
            connection = http.client.HTTPSConnection(address, timeout=30, context=context)
        else:
            connection = http.client.HTTPConnection(address, timeout=30)
        with contextlib.closing(connection):
            connection.request(method, path, body, dict(request.headers))
            response = connection.getresponse()
            return response.status, response.read()

    def make_bucket(self, name=None):
        name = name or f"test-{os.urandom(6).hex()}"
        status, body = self.request("PUT", f"/{name}")
        assert status == 200, body
        return name

    def client(self, service="s3"):
        """botocore's own client, as the server's administrator."""
        from botocore.config import Config
        from botocore.session import Session

        return Session().create_client(
            service,
            self.region,
            endpoint_url=self.endpoint,
            verify=self.ca_bundle and str(self.ca_bundle),
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    def restrict(self, monkeypatch, policy):
        """Give this process and its children credentials that may do only what `policy` says."""
        keys = self.client("sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/test",
            RoleSessionName="test",
            Policy=json.dumps(policy, separators=(",", ":")),
        )["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])

    def configure(self, monkeypatch):
        """Point the AWS settings of this process and its children at the server."""
        monkeypatch.setenv("AWS_ENDPOINT_URL", self.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
        monkeypatch.setenv("AWS_REGION", self.region)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if self.ca_bundle:
            monkeypatch.setenv("AWS_CA_BUNDLE", str(self.ca_bundle))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_minio(folder, region=REGION):
    """Serves HTTPS if `folder`/certs holds public.crt and private.key."""
    require("minio")
    program = shutil.which("minio")
    certificate = folder / "certs" / "public.crt"
    ca_bundle = certificate if certificate.exists() else None
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_SITE_REGION": region,
        "MINIO_DOMAIN": "localhost",  # for virtual-hosted requests
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_CI_CD": "on",  # no large buffers ahead of need
    }
    log = folder / "log"
    for _ in range(3):  # another process may take the port first
        address = f"127.0.0.1:{free_port()}"
        server = Minio(f"{'https' if ca_bundle else 'http'}://{address}", ca_bundle, region)
        command = [program, "server", "--address", address, "--certs-dir", certificate.parent]
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*command, folder / "data"], env=environment, stdout=output, stderr=output
            )
        try:
            if _came_up(server, process):
                yield server
                return
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(folder / "data", ignore_errors=True)
    pytest.fail(f"minio did not start:\n{log.read_text()}")


def _came_up(server, process):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, http.client.HTTPException):
            # It answers before it has loaded the settings of its buckets and its users.
            if all(
                server.request("GET", path)[0] == 200 for path in ("/minio/health/cluster", "/")
            ):
                return True
        time.sleep(0.05)
    return False


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """One server for the run, or for each pytest-xdist worker."""
    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_location(minio, monkeypatch, isolated_environment):
    """s3://bucket/prefix in a new bucket, with the AWS settings to reach it."""
    minio.configure(monkeypatch)
    return f"s3://{minio.make_bucket()}/prefix"
