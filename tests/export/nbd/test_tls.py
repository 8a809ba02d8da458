import datetime
import os
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from blockhaul import UsageError
from blockhaul.runtime.buffers import KIB, MIB
from tests.export.nbd.rig import (
    ABORT,
    ACK,
    DISCONNECT,
    EXPORT_NAME,
    GO,
    INFO,
    INVALID,
    LIST,
    READ,
    STARTTLS,
    STRUCTURED,
    TLS_REQUIRED,
    WRITE,
    MemoryDisk,
    export,
    option,
    request,
    until,
)
from tests.sources.nbd.test_tls import make_certificates
from tests.support.volumes import noise


@pytest.fixture
def pki(tmp_path):
    return make_certificates(tmp_path / "pki")


def secured(rig, pki, own, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cafile=pki / "ca-cert.pem")
    context.maximum_version = version
    context.options &= ~getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    if own:
        context.load_cert_chain(own / "client-cert.pem", own / "client-key.pem")
    client = rig.dial().greet()
    assert client.verdict(STARTTLS) == ACK
    client.socket = context.wrap_socket(
        client.socket, server_hostname="storage", suppress_ragged_eofs=False
    )
    return client


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_with_a_certificate_is_served(rig, pki, version):
    assert rig.serve(MemoryDisk(MIB), tls=pki).uri.startswith("nbds://127.0.0.1:")
    client = secured(rig, pki, pki, version)
    assert client.verdict(STARTTLS) == INVALID
    assert not client.go().call(WRITE, 0, data=noise(MIB)).error
    assert client.read(0, MIB) == noise(MIB)


def test_nothing_is_told_without_tls(rig, pki):
    rig.serve(MemoryDisk(KIB), tls=pki)
    client = rig.dial().greet()
    for asked in [(LIST,), (STRUCTURED,), (INFO, export()), (GO, export("other")), (GO, export())]:
        assert [kind for kind, _ in client.option(*asked)] == [TLS_REQUIRED]
    client.send(option(EXPORT_NAME))
    assert client.rest() == b""
    rig.warned("without TLS")


def test_plain_text_that_follows_starttls_is_not_obeyed(rig, pki):
    rig.serve(disk := MemoryDisk(KIB), tls=pki)
    client = rig.dial().greet()
    client.send(option(STARTTLS) + option(GO, export()) + request(READ, 0, 1))
    client.rest()
    rig.warned("failed at TLS")
    assert not disk.calls


def revoke_client(pki):
    authority, client = (
        x509.load_pem_x509_certificate((pki / f"{role}-cert.pem").read_bytes())
        for role in ("ca", "client")
    )
    key = serialization.load_pem_private_key((pki / "ca-key.pem").read_bytes(), None)
    now, hour = datetime.datetime.now(datetime.UTC), datetime.timedelta(hours=1)
    entry = x509.RevokedCertificateBuilder(client.serial_number, now - hour).build()
    builder = x509.CertificateRevocationListBuilder(authority.subject, now - hour, now + hour)
    revoked = builder.add_revoked_certificate(entry).sign(key, hashes.SHA256())
    (pki / "ca-crl.pem").write_bytes(revoked.public_bytes(serialization.Encoding.PEM))


@pytest.mark.parametrize(
    ("kind", "words"),
    [("none", "DID_NOT_RETURN"), ("foreign", "failed at TLS"), ("revoked", "certificate revoked")],
)
def test_a_client_without_a_good_certificate_is_dropped(rig, pki, tmp_path, kind, words):
    own = {"none": None, "foreign": make_certificates(tmp_path / "other"), "revoked": pki}[kind]
    if kind == "revoked":
        revoke_client(pki)
    rig.serve(MemoryDisk(KIB), tls=pki)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        secured(rig, pki, own).go()
    rig.warned(words)


def test_stalls_under_tls_are_dropped(rig, pki, clock):
    rig.serve(MemoryDisk(64 * MIB), tls=pki, timeout=1)
    bystander = secured(rig, pki, pki).go()
    bystander.call(WRITE, 1, data=noise(MIB))  # records that span many reads
    rig.dial().greet().option(STARTTLS)
    secured(rig, pki, pki).go().send(request(READ, 0, 32 * MIB) * 4)
    secured(rig, pki, pki).go().send(request(WRITE, 0, 2) + b"x")
    for start_of_a_record in (b"\x17\3", b"\x17\3\3\0\x40", b"\x17\3\3\0\x40x"):
        os.write(secured(rig, pki, pki).go().socket.fileno(), start_of_a_record)
    with clock.running():
        until(lambda: len(rig.warnings) >= 6)
    assert sorted(each.split()[4] for each in rig.warnings) == ["finish"] * 5 + ["take"]
    assert bystander.read(0, 1) == b"\0"


@pytest.mark.parametrize("goodbye", [option(ABORT), option(GO, export()) + request(DISCONNECT)])
def test_a_goodbye_ends_tls_in_good_order(rig, pki, goodbye):
    rig.serve(MemoryDisk(KIB), tls=pki)
    (client := secured(rig, pki, pki)).send(goodbye)
    assert client.rest()
    assert not rig.warnings


def test_certificates_permit_an_address_beyond_loopback(rig, pki, withheld):
    rig.serve(MemoryDisk(KIB), "192.0.2.1:10809", tls=pki)
    assert withheld == [("192.0.2.1", 10809)]


@pytest.mark.parametrize("name", ["ca-cert.pem", "ca-crl.pem", "server-cert.pem", "server-key.pem"])
def test_a_bad_file_is_named_before_anything_is_bound(rig, pki, withheld, name):
    (pki / name).write_text("not PEM")
    with pytest.raises(UsageError, match=f"cannot load .*{name}"):
        rig.serve(MemoryDisk(KIB), "192.0.2.1:10809", tls=pki)
    with pytest.raises(UsageError, match="is empty"):
        rig.serve(MemoryDisk(KIB), "192.0.2.1:10809", tls="")
    assert not withheld
