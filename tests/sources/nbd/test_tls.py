import datetime
import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from blockhaul import UsageError, VolumeError
from blockhaul.runtime.buffers import MIB
from tests.sources.nbd.servers import free_port, unix_uri
from tests.support.volumes import PlainSource, SparseVolume, noise

pytestmark = pytest.mark.slow


def make_certificates(folder, host="storage"):
    """An authority, a server called `host` and a client, under the names that QEMU uses."""
    folder.mkdir()
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "server", "client")}
    names = {role: x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, role)]) for role in keys}
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    for role, key in keys.items():
        is_ca, public = role == "ca", key.public_key()
        builder = x509.CertificateBuilder(
            names["ca"], names[role], public, x509.random_serial_number(), now - day, now + day
        )
        for extension, critical in [
            (x509.BasicConstraints(is_ca, None), True),
            (x509.KeyUsage(True, False, True, False, False, is_ca, is_ca, False, False), True),
            (x509.ExtendedKeyUsage(purposes), False),
            (x509.SubjectAlternativeName([x509.DNSName(host)]), False),
            (x509.SubjectKeyIdentifier.from_public_key(public), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key()), False),
        ]:
            builder = builder.add_extension(extension, critical)
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        certificate = builder.sign(keys["ca"], hashes.SHA256())
        (folder / f"{role}-cert.pem").write_bytes(certificate.public_bytes(pem))
        private = key.private_bytes(pem, form, serialization.NoEncryption())
        (folder / f"{role}-key.pem").write_bytes(private)
    return folder


@pytest.fixture
def pki(tmp_path):
    return make_certificates(tmp_path / "pki")


@pytest.mark.parametrize("server", ["nbdkit", "qemu-nbd"])
def test_a_volume_goes_both_ways_over_tls_with_a_client_certificate(
    site, servers, pki, tmp_path, server
):
    (disk := tmp_path / "disk").write_bytes(noise(40 * MIB, 1))
    if server == "nbdkit":
        options = ["--tls=require", f"--tls-certificates={pki}", "--tls-verify-peer"]
        servers.nbdkit(*options, "file", disk, port=(port := free_port()))
        uri = f"nbds://127.0.0.1:{port}/?tls-certificates={pki}&tls-hostname=storage"
    else:
        credentials = f"--object=tls-creds-x509,id=t,endpoint=server,dir={pki},verify-peer=on"
        path = servers.qemu_nbd(credentials, "--tls-creds=t", "-t", "-f", "raw", disk)
        uri = unix_uri(path, scheme="nbds", tls_certificates=pki, tls_hostname="storage")
    wanted = site.repo.backup(PlainSource(SparseVolume.of(noise(40 * MIB)))).snapshot
    site.repo.restore(wanted, uri, overwrite=True)
    assert disk.read_bytes() == noise(40 * MIB)
    assert site.repo.backup(uri).snapshot.members[0].root == wanted.members[0].root


def test_each_way_for_tls_to_fail_is_explained(site, servers, pki, tmp_path):
    options = ["--tls=require", f"--tls-certificates={pki}", "--tls-verify-peer"]
    secure, plain = servers.nbdkit(*options, "null"), servers.nbdkit("--tls=off", "null")
    other = make_certificates(tmp_path / "other")
    (anonymous := tmp_path / "anonymous").mkdir()
    shutil.copy(pki / "ca-cert.pem", anonymous)

    def uri(path, folder, host="storage"):
        return unix_uri(path, scheme="nbds", tls_certificates=folder, tls_hostname=host)

    for locator, complaint in [
        (unix_uri(secure), "requires TLS, so use nbds"),
        (uri(plain, pki), "offers no TLS"),
        (uri(secure, other), "certificate is not trusted"),
        (unix_uri(secure, scheme="nbds"), "certificate is not trusted"),
        (uri(secure, pki, "elsewhere"), "not valid for 'elsewhere'"),
        (uri(secure, anonymous), "cannot open .* log"),
    ]:
        with pytest.raises(VolumeError, match=complaint):
            site.repo.backup(locator)
    with pytest.raises(UsageError, match=r"cannot load ca-cert\.pem"):
        site.repo.backup(uri(secure, tmp_path))
