"""`blockhaul gateway` for tests: the real command, on loopback."""

import contextlib
import http.client
import json
import os
import ssl
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import pytest

BUCKET = "backups"
ADMIN = "admin"
"""The tenant that may do anything anywhere."""


def secret_of(tenant):
    return f"the-secret-key-of-{tenant}"


def write_tenants(path, tenants):
    """`tenants` gives the fields of each, by name, which is also its access key."""
    lines = []
    for name, fields in {ADMIN: {"prefix": "", "role": "maintain"}, **tenants}.items():
        fields = {"access-key": name, "secret-key": secret_of(name), **fields}
        lines += [f"[tenants.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in fields.items())]
    new = path.with_suffix(".new")
    new.touch(0o600)
    new.write_text("\n".join(lines) + "\n")
    new.replace(path)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return result


@dataclass
class Gateway:
    endpoint: str
    metrics_endpoint: str
    process: subprocess.Popen
    folder: Path
    store: Path | str
    ca_bundle: Path | None
    _clients: dict = field(default_factory=dict)

    @property
    def tenants_file(self):
        return self.folder / "tenants.toml"

    @property
    def messages(self):
        return (self.folder / "stderr").read_text()

    def location(self):
        """A new prefix, for ADMIN."""
        return f"s3://{BUCKET}/{os.urandom(6).hex()}"

    def environment(self, tenant=ADMIN):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": tenant,
            "AWS_SECRET_ACCESS_KEY": secret_of(tenant),
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | ({"AWS_CA_BUNDLE": str(self.ca_bundle)} if self.ca_bundle else {})

    def configure(self, monkeypatch, tenant=ADMIN):
        """Point the AWS settings of this process and its children at the gateway."""
        monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
        for name, value in self.environment(tenant).items():
            monkeypatch.setenv(name, value)

    def client(self, tenant=ADMIN):
        """boto3 with its defaults, but for retries."""
        import boto3
        from botocore.config import Config

        if tenant not in self._clients:
            self._clients[tenant] = boto3.client(
                "s3",
                "us-east-1",
                endpoint_url=self.endpoint,
                verify=self.ca_bundle and str(self.ca_bundle),
                aws_access_key_id=tenant,
                aws_secret_access_key=secret_of(tenant),
                config=Config(proxies={}, retries={"total_max_attempts": 1}),
            )
        return self._clients[tenant]

    def connect(self):
        address = urlsplit(self.endpoint).netloc
        if self.ca_bundle:
            context = ssl.create_default_context(cafile=self.ca_bundle)
            return http.client.HTTPSConnection(address, timeout=60, context=context)
        return http.client.HTTPConnection(address, timeout=60)

    def sign(self, method, target, headers=None, tenant=ADMIN, when=None):
        """The headers of a request, signed by botocore. `target` is taken as it is spelled."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(when or time.time()))
        headers = {
            "host": urlsplit(self.endpoint).netloc,
            "x-amz-date": stamp,
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            **(headers or {}),
        }
        request = AWSRequest(method, self.endpoint + target, headers)
        request.context["timestamp"] = stamp
        auth = S3SigV4Auth(Credentials(tenant, secret_of(tenant)), "s3", "us-east-1")
        text = auth.string_to_sign(request, auth.canonical_request(request))
        return headers | {
            "authorization": f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, "
            f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(request))}, "
            f"Signature={auth.signature(text, request)}"
        }

    def send(self, method, target, body=None, headers=None):
        """Just these headers. Returns a `Reply`."""
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, target, body, headers or {})
            return Reply.of(connection)

    def request(self, method, target, body=None, headers=None, tenant=ADMIN):
        return self.send(method, target, body, self.sign(method, target, headers, tenant))

    def ask_operator_port(self, path):
        address = urlsplit(self.metrics_endpoint).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", path)
            return Reply.of(connection)

    def metric(self, name, **labels):
        """The sum of the samples of blockhaul_gateway_`name` that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.ask_operator_port("/metrics").body.decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"blockhaul_gateway_{name}"
            and labels.items() <= sample.labels.items()
        )


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def of(cls, connection):
        response = connection.getresponse()
        return cls(response.status, response.headers, response.read())

    @property
    def outcome(self):
        """S3's code for a refusal, or else the status."""
        code = self.body.partition(b"<Code>")[2].partition(b"<")[0].decode()
        return code if code and self.status >= 400 else self.status


@contextlib.contextmanager
def run_gateway(folder, *flags, store=None, tenants=None, tls=False, environment=None, wrap=()):
    """By default the store is `folder`/store. `environment` has the AWS settings for an S3 one."""
    folder.mkdir(parents=True, exist_ok=True)
    if store is None:
        (store := folder / "store").mkdir(exist_ok=True)
    write_tenants(folder / "tenants.toml", tenants or {})
    command = [*wrap, sys.executable, "-m", "blockhaul", "gateway", store, "--json"]
    command += ["--tenants", folder / "tenants.toml", "--listen", "0", "--metrics-listen", "0"]
    if tls:
        make_certificate(folder)
        command += ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "BLOCKHAUL_")) and not name.lower().endswith("_proxy")
    }
    isolated = {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    with (folder / "stderr").open("w") as messages:
        process = subprocess.Popen(
            [*map(str, command), *map(str, flags)],
            env=inherited | isolated | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=messages,
        )
    try:
        document = b""
        while not document.endswith(b"}\n") and (line := process.stdout.readline()):
            document += line
        if "endpoint" not in (told := json.loads(document or "{}")):
            pytest.fail(f"the gateway did not start:\n{(folder / 'stderr').read_text()}")
        ca_bundle = folder / "ca.pem" if tls else None
        yield Gateway(told["endpoint"], told["metrics"], process, folder, store, ca_bundle)
    finally:
        process.kill()  # its other processes then drain
        process.wait()
        process.stdout.close()


def make_certificate(folder):
    """cert.pem and key.pem for 127.0.0.1, from a new authority in ca.pem."""
    import trustme

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
