"""`blockhaul hub` as its operator meets it: the first start, an upgrade, TLS, and wrong options."""

import gzip
import ipaddress
import re
import signal
import socket
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from blockhaul.runtime.errors import UsageError
from tests.fleet.hub.scripted import now
from tests.support.hub import eventually, running_hub

pytestmark = pytest.mark.xdist_group("hub")

# Made by the first release, and stopped by SIGKILL. The spoke `east` holds the job `held`.
FROZEN = Path(__file__).with_name("hub-1.sqlite.gz")
FROZEN_TOKEN, FROZEN_CREDENTIAL = "frozen-admin-token-for-tests", "c" * 32


def blockhaul_hub(*options):
    command = [sys.executable, "-m", "blockhaul", "hub", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=80, check=False)


def write_certificate(folder):
    """Returns what a client needs to trust it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=hub")
    start, address = datetime.now(UTC) - timedelta(1), ipaddress.ip_address("127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, start + timedelta(2))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(address)]), False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (folder / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    trust = ssl.create_default_context(cafile=folder / "cert")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return trust


@pytest.mark.slow
def test_a_hub_of_the_first_release_goes_on_where_it_was_killed_now_with_tls(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/hub.sqlite").write_bytes(gzip.decompress(FROZEN.read_bytes()))
    options = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    with running_hub(tmp_path, *options, tls=write_certificate(tmp_path)) as hub:
        assert (hub.url[:6], hub.token) == ("https:", None)
        hub.token = FROZEN_TOKEN
        renewed = write_certificate(tmp_path)
        assert hub.call("GET", "/policies/nightly")["volumes"] == 1
        assert hub.call("GET", "/volumes")["items"][0]["last_snapshot"] == "3fa4c2d1"

        def send(route, **message):
            return hub.request("POST", f"/spoke/v1/{route}", message, token=FROZEN_CREDENTIAL)[1]

        def trusted():
            hub.tls = renewed
            try:
                return hub.call("GET", "/whoami")
            except ssl.SSLCertVerificationError:
                return False

        eventually(trusted)
        send("report", job="held", attempt=1, state="failed", started=now(), finished=now())
        (order,) = eventually(lambda: send("poll", session="s", free=1, wait=5)["orders"])
        assert (order["job"], order["attempt"]) == ("held", 2), "its workflow grants the retry"

        second = blockhaul_hub("--data", tmp_path / "data", "--listen", "0")
        assert (second.returncode, "another hub is using" in second.stderr) == (2, True)
        spare = blockhaul_hub("--data", tmp_path / "data", "--new-admin-token").stdout.strip()
        assert hub.call("GET", "/whoami", token=spare)["role"] == "admin"
        hub.process.send_signal(signal.SIGTERM)
        assert (hub.process.wait(), hub.log()) == (0, "read the certificate again\n")


def test_a_migration_is_applied_whole_and_once_and_a_newer_schema_is_refused(desk):
    from blockhaul.fleet.hub.migrations import migrate, scripts

    desk.enrol("east")
    later = "CREATE TABLE later (id TEXT);\nINSERT INTO later SELECT name FROM spokes;\n"
    with pytest.raises(Exception, match="nowhere"):
        desk.write(migrate, [*scripts(), later + "INSERT INTO spokes (nowhere) VALUES (1);\n"])
    for _ in range(2):
        desk.write(migrate, [*scripts(), later])
    assert desk.count("later") == 1
    with pytest.raises(UsageError, match="upgrade it"):
        desk.write(migrate, scripts())


@pytest.mark.parametrize("desk", ["sqlite"], indirect=True)
def test_a_new_token_file_replaces_the_old_and_a_restart_revives_none(desk, tmp_path):
    from blockhaul.fleet.hub import tokens
    from blockhaul.fleet.hub.database import Database
    from blockhaul.fleet.hub.refusals import UnauthorizedError
    from blockhaul.fleet.hub.settings import Settings

    for secret in ("old", "old", "new", "old"):
        database = Database(Settings(tmp_path, admin_token=secret), desk.database.metrics)
        assert database.write(tokens.first_token) is None
        database.engine.dispose()
    assert desk.read(tokens.authenticate, "new").role == "admin"
    with pytest.raises(UnauthorizedError):
        desk.read(tokens.authenticate, "old")


def test_wrong_options_are_refused_with_the_cause(tmp_path, capsys, monkeypatch):
    from blockhaul.cli.main import main

    monkeypatch.chdir(tmp_path)
    Path("short").write_text("hunter2\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in [
            ("--database postgresql://me:hunter2@127.0.0.1/hub", "never an argument"),
            ("--database postgresql://127.0.0.1/hub?password=hunter2", "never an argument"),
            ("--database mysql://me:hunter2@127.0.0.1/hub", "takes a URL such as"),
            ("--database postgresql://127.0.0.1/hub --data x", "give one of them"),
            ("--tls-cert short", "needs both"),
            ("--tls-cert short --tls-key short", "they are not a pair"),
            ("--tls-cert short --tls-key none", "cannot read none"),
            ("--admin-token-file short", "20 to 200 characters"),
            ("--webhook-file short", "holds no URL"),
            ("--lost-after 0", "must be from 1s"),
            ("--data short/x", "give another --data"),
            ("--new-admin-token", "there is no hub in"),
            (f"--listen {taken.getsockname()[1]}", "already in use"),
        ]:
            assert main(["hub", "--listen", "0", *options.split()]) == 2
            said = capsys.readouterr().err
            assert cause in said
            assert "hunter2" not in said


@pytest.mark.slow
def test_a_wrong_database_password_is_named_and_not_shown(postgres, tmp_path):
    (tmp_path / "password").write_text("hunter2")
    options = ["--database", postgres.url, "--database-password-file", tmp_path / "password"]
    run = blockhaul_hub("--listen", "0", *options)
    assert run.returncode == 1
    assert re.fullmatch(r"error: cannot use the database: .*authentication failed.*\n", run.stderr)
    assert "hunter2" not in run.stderr
