"""Connections, time-outs, proxies and TLS."""

import base64
import ipaddress
import os
import socket
import time
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import (
    CancelledError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    TransientStoreError,
    UnreachableError,
)
from blockhaul.stores.probe import probe
from tests.support.minio import run_minio
from tests.support.s3_proxy import DROP, STALL, Reply, S3Proxy, first, s3_error

LARGE = bytes(32 * MIB)  # more than the sockets can hold


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="module")
def tls_minio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls-minio")
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.now(UTC)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
        )
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "certs").mkdir()
    (folder / "certs/public.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "certs/private.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    with run_minio(folder) as server:
        yield server


@pytest.fixture
def tls_location(tls_minio, proxy, monkeypatch):
    tls_minio.configure(monkeypatch)
    return f"s3://{tls_minio.make_bucket()}"


def test_one_connection_serves_every_kind_of_request_and_reply(store, proxy):
    taken = s3_error(412, "PreconditionFailed")  # MinIO hangs up after its own
    puts = iter([None, taken])
    proxy.hook = lambda request: next(puts) if "if-none-match" in request.headers else None
    assert probe(store)
    store.put("empty", b"")
    assert store.get("empty") == b""
    assert store.get_into("empty", 5, memoryview(bytearray(1))) == 0
    with pytest.raises(ObjectMissingError):
        store.get("absent")
    store.delete("empty")
    assert len(proxy.connections) == 1


def test_a_connection_that_the_server_closed_is_replaced_silently(store, proxy):
    store.put("a", b"x")
    proxy.hang_up()
    assert store.get("a") == b"x"
    proxy.hang_up()
    store.put("b", bytes(MIB))
    assert len(proxy.connections) == 3


def test_a_new_connection_that_is_dropped_is_transient(store, proxy):
    store.put("a", b"x")
    proxy.hook = lambda request: DROP
    with pytest.raises(TransientStoreError):
        store.get("a")
    assert len(proxy.connections) == 2


def test_a_put_if_absent_whose_reply_was_lost_finds_its_own_object(store, proxy):
    proxy.hook = first(1, lambda request: request.forward() and DROP)
    with pytest.raises(TransientStoreError):
        store.put("a", b"x", if_absent=True)
    with pytest.raises(ObjectExistsError):
        store.put("a", b"x", if_absent=True)


def test_a_refusal_during_an_upload_is_reported_as_itself(store, proxy):
    refusal = s3_error(403, "AccessDenied")
    refusal.close = True
    proxy.hook = lambda request: refusal
    with pytest.raises(StoreError, match="AccessDenied"):
        store.put("a", LARGE)


def test_success_before_the_upload_is_through_is_not_believed(store, proxy):
    proxy.hook = lambda request: Reply(200, close=True)
    with pytest.raises(TransientStoreError):
        store.put("a", LARGE)
    assert len(proxy.requests) == 1


def test_a_refused_connection_is_unreachable(connect, closed_port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_port)
    with pytest.raises(UnreachableError, match=f"{closed_port}: Connection refused"):
        connect().get("a")


def test_an_unknown_host_is_unreachable(store, monkeypatch):
    def unknown(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UnreachableError, match="not known"):
        store.get("a")


def test_silence_times_out(connect, proxy):
    store = connect(timeout=0.1)
    proxy.hook = lambda request: STALL
    for request in (lambda: store.get("a"), lambda: store.put("a", LARGE)):
        with pytest.raises(TransientStoreError, match=r"silent for 0\.1 s"):
            request()


@pytest.mark.slow
def test_an_upload_may_take_longer_than_the_time_out_while_it_moves(connect, proxy):
    def read_slowly(request):
        # So small a window keeps the upload in the client's kernel after its last `send`.
        proxy.connections[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
        for _ in range(request.size // (32 * KIB)):
            request.stream.read(32 * KIB)
            time.sleep(0.07)
        request.body = b""
        return Reply(200, {name: request.headers[name] for name in ["x-amz-checksum-crc32"]})

    proxy.hook = read_slowly
    connect(timeout=2).put("a", bytes(2 * MIB))


def slowly(piece, count):
    def pieces():
        for _ in range(count):
            yield piece
            time.sleep(0.02)

    return lambda request: Reply(200, {"content-length": str(len(piece) * count)}, pieces())


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_time_out_while_it_moves(connect, proxy):
    proxy.hook = slowly(bytes(KIB), 125)
    assert connect(timeout=2).get("a") == bytes(125 * KIB)


@pytest.mark.slow
def test_a_trickle_is_given_up_on(connect, proxy):
    proxy.hook = slowly(b"x", 100_000)
    with pytest.raises(TransientStoreError, match="less than 1 KiB/s"):
        connect(timeout=0.3).get("a")


def test_closing_the_store_cancels_a_request_in_flight(store, proxy):
    proxy.hook = first(1, lambda request: store.close() or STALL)
    with pytest.raises(CancelledError):
        store.get("a")
    store.put("a", b"x")


@pytest.mark.parametrize("style", ["path", "virtual"])
def test_both_addressing_styles_work_through_a_proxy(connect, proxy, minio, monkeypatch, style):
    bucket = minio.make_bucket(f"a.{os.urandom(4).hex()}")
    monkeypatch.setenv("BLOCKHAUL_S3_ADDRESSING", style)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{proxy.server_port}")
    monkeypatch.setenv("http_proxy", proxy.endpoint.replace("//", "//me:p%40ss@"))
    assert probe(connect(f"s3://{bucket}"))
    host = f"localhost:{proxy.server_port}"
    url = f"http://{host}/{bucket}" if style == "path" else f"http://{bucket}.{host}"
    assert proxy.requests[0].target.startswith(f"{url}/probes/")
    login = proxy.requests[0].headers["proxy-authorization"].removeprefix("Basic ")
    assert base64.b64decode(login) == b"me:p@ss"


def test_no_proxy_goes_round_the_proxy(connect, closed_port, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", closed_port.replace("http://", "me:hunter2@"))
    with pytest.raises(UnreachableError, match=f"through the proxy {closed_port}"):
        connect().put("a", b"x")
    monkeypatch.setenv("no_proxy", "other.test,127.0.0.1")
    connect().put("a", b"x")


def test_https_works_with_a_ca_bundle(connect, tls_location):
    store, data, buffer = connect(tls_location), os.urandom(MIB), bytearray(MIB)
    store.put("a", data)
    store.get_into("a", 0, memoryview(buffer))
    assert store.get("a") == buffer == data


def test_a_refusal_during_an_upload_over_https_is_reported_as_itself(
    connect, tls_location, monkeypatch
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
    with pytest.raises(StoreError, match="InvalidAccessKeyId"):
        connect(tls_location).put("a", LARGE)


@pytest.mark.parametrize("fault", ["unknown authority", "other name", "no TLS"])
def test_a_server_that_is_not_verified_is_refused_for_good(
    connect, tls_location, tls_minio, minio, monkeypatch, fault
):
    if fault == "unknown authority":
        monkeypatch.delenv("AWS_CA_BUNDLE")
    elif fault == "other name":
        monkeypatch.setenv("AWS_ENDPOINT_URL", tls_minio.endpoint.replace("127.0.0.1", "localhost"))
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint.replace("http", "https"))
    with pytest.raises(StoreError, match=r"not trusted.*AWS_CA_BUNDLE|not speak TLS") as caught:
        connect(tls_location).get("a")
    assert type(caught.value) is StoreError


def test_https_is_tunnelled_through_a_proxy(connect, tls_location, tls_minio, monkeypatch):
    with S3Proxy(tls_minio.endpoint, first(1, lambda request: Reply(407))) as tunnel:
        monkeypatch.setenv("https_proxy", tunnel.endpoint.replace("//", "//me:pass@"))
        store = connect(tls_location)
        with pytest.raises(StoreError, match=r"407.*check https_proxy"):
            store.get("a")
        assert probe(store)
    request = tunnel.requests[-1]
    assert (request.method, f"https://{request.target}") == ("CONNECT", tls_minio.endpoint)
    assert "proxy-authorization" in request.headers
