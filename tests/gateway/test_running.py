"""A gateway's life: starting, reloading, losing a process, a replica or its store, and draining."""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from blockhaul import Repository
from blockhaul.cli.main import main
from blockhaul.gateway.opening import open_backend
from blockhaul.gateway.worker import REQUEST_THREADS
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import ObjectExistsError, TransientStoreError
from tests.gateway import wire
from tests.gateway.conftest import TENANTS
from tests.support.balancer import Balancer
from tests.support.gateway import make_certificate, run_gateway, wait_until, write_tenants
from tests.support.programs import require
from tests.support.rig import new_secret, own_budget
from tests.support.s3_proxy import Reply, S3Proxy, s3_error
from tests.support.volumes import noise

pytestmark = pytest.mark.xdist_group("gateway")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent", "is not a directory; create or mount it"),
        ("http://store", "cannot start with http://"),
        (". --tls-cert tenants.toml", "both --tls-cert and --tls-key"),
        (". --tls-cert tenants.toml --tls-key tenants.toml", "they are not a pair"),
        (". --listen nonsense", "--listen takes"),
        (". --listen TAKEN", "Address already in use"),
        (". --bucket A", "--bucket takes"),
        (". --processes 0", "--processes takes"),
        (". --memory 1K", "--memory takes"),
        (". --memory 1000000T", "lower --memory"),
        (". --access-log absent/log", "cannot write the access log"),
        (". --rdma-transport carrier-pigeon", "no RDMA transport"),
        (". --tenants absent.toml", "cannot read absent.toml"),
    ],
)
def test_a_wrong_option_is_explained(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tenants(tmp_path / "tenants.toml", {})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = words.replace("TAKEN", str(taken.getsockname()[1])).split()
        assert main(["gateway", "--tenants", "tenants.toml", "--listen", "0", *words]) == 2
    assert message in capsys.readouterr().err


def test_beyond_loopback_it_takes_tls_or_the_operators_word(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    write_tenants(tenants := tmp_path / "tenants.toml", {})
    assert main(["gateway", str(tmp_path), "--tenants", str(tenants), "--listen", "0.0.0.0:0"]) == 2
    assert "--insecure" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch, capsys):
    for name in ("processes", "worker"):
        monkeypatch.delitem(sys.modules, f"blockhaul.gateway.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "uvloop", None)
    assert main(["gateway", ".", "--tenants", "tenants.toml"]) == 2
    assert "blockhaul[gateway]" in capsys.readouterr().err


@pytest.mark.slow
def test_tenants_and_the_certificate_change_with_no_restart(tmp_path):
    with run_gateway(tmp_path, tenants=TENANTS, tls=True) as gateway:

        def outcome(tenant):
            return gateway.request("HEAD", "/backups", tenant=tenant).status

        gateway.tenants_file.write_text("[tenants.alice\n")
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "keeps what it had" in gateway.messages)
        assert (outcome("alice"), gateway.metric("files_current")) == (200, 0)
        write_tenants(gateway.tenants_file, {"bob": {"prefix": "bob", "role": "read"}})
        said = gateway.messages.count("read the certificate again")
        make_certificate(tmp_path)
        wait_until(lambda: gateway.messages.count("read the certificate again") > said)
        wait_until(lambda: gateway.metric("files_current"))
        assert (outcome("alice"), outcome("bob")) == (403, 200)


@pytest.mark.slow
def test_a_drain_lets_an_upload_finish(tmp_path):
    with run_gateway(tmp_path, "--processes", 2, tenants=TENANTS) as gateway:
        children = psutil.Process(gateway.process.pid).children()
        with wire.connect(gateway) as idle, wire.begin_put(gateway, "alice/a", 2 * MIB) as client:
            client.sendall(bytes(MIB))
            gateway.process.terminate()
            wait_until(lambda: gateway.ask_operator_port("/readyz").status == 503)
            assert wire.bytes_until_closed(idle) == 0
            client.sendall(bytes(MIB))
            assert wire.reply_on(client).status == 200
        assert gateway.process.wait(60) == 0
        assert (gateway.store / "alice/a").stat().st_size == 2 * MIB
        assert not any(child.is_running() for child in children)


@pytest.mark.slow
def test_a_drain_ends_in_time_and_keeps_no_part_of_an_upload(tmp_path):
    flags = ("--drain-timeout", "0", "--client-timeout", "10m")
    with run_gateway(tmp_path, *flags, tenants=TENANTS) as gateway:
        with wire.begin_put(gateway, "alice/a", 3 * MIB) as client:
            client.sendall(bytes(2 * MIB))
            gateway.process.terminate()
            assert gateway.process.wait(60) == 0
        assert gateway.messages.splitlines()[-1] == "warning: --drain-timeout cut off 1 request"
        assert not [path for path in gateway.store.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_process_that_dies_is_replaced_and_none_outlives_the_first(tmp_path):
    with run_gateway(tmp_path, "--processes", 2, tenants=TENANTS) as gateway:
        first = psutil.Process(gateway.process.pid)
        write_tenants(gateway.tenants_file, {})
        for child in first.children():
            child.kill()
        wait_until(lambda: gateway.messages.count("is started again") == 2)
        wait_until(lambda: gateway.metric("buffer_limit_bytes") == 2 * 128 * MIB)
        assert gateway.request("HEAD", "/backups").status == 200
        assert gateway.request("HEAD", "/backups", tenant="alice").status == 403
        children = first.children()
        gateway.process.kill()
        wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_an_empty_mount_point_is_an_outage_and_not_an_empty_store(tmp_path):
    with run_gateway(tmp_path) as gateway:
        gateway.request("PUT", "/backups/a", b"x")
        gateway.store.rename(tmp_path / "away")
        gateway.store.mkdir()
        for method, target in (("GET", "/backups/a"), ("PUT", "/backups/b"), ("GET", "/backups")):
            reply = gateway.request(method, target, b"")
            assert reply.outcome == "ServiceUnavailable"
            assert os.fsencode(tmp_path) not in reply.body
        assert gateway.send("GET", "/readyz").status == 503
        (tmp_path / "away").replace(gateway.store)
        assert gateway.request("GET", "/backups/a").body == b"x"
        wait_until(lambda: gateway.send("GET", "/readyz").status == 200)


def test_a_listing_that_the_directory_left_midway_does_not_pass_for_whole(tmp_path):
    for name in ("store/a/1", "store/b/2"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    listing = open_backend(tmp_path / "store").objects("", "")
    assert next(listing).key == "a/1"
    (tmp_path / "store").rename(tmp_path / "away")
    with pytest.raises(TransientStoreError):
        list(listing)


def test_deleting_the_last_object_leaves_the_store(tmp_path):
    (store := tmp_path / "snapshots/store").mkdir(parents=True)
    (store / "a").touch()
    open_backend(store).remove("a")
    assert list(store.iterdir()) == []


@pytest.mark.slow
def test_metrics_and_reloads_go_on_while_the_store_hangs(minio, s3_location, tmp_path):
    held, release = [], threading.Event()

    def hang(request):
        held.append(request)
        release.wait(120)

    with S3Proxy(minio.endpoint) as proxy, contextlib.ExitStack() as stack:
        settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        settings["AWS_ENDPOINT_URL"] = proxy.endpoint
        gateway = stack.enter_context(
            run_gateway(tmp_path, store=s3_location, tenants=TENANTS, environment=settings)
        )
        stack.callback(release.set)
        proxy.hook = hang
        for _ in range(2 * REQUEST_THREADS):
            stack.enter_context(wire.begin(gateway, "GET", "/backups/alice/a", {}))
        wait_until(lambda: held)
        write_tenants(gateway.tenants_file, {})
        wait_until(lambda: "read the tenants again" in gateway.messages)
        assert gateway.metric("requests_total") == 0


@pytest.mark.slow
def test_an_idle_gateway_gives_back_the_threads_of_a_burst(tmp_path):
    with run_gateway(tmp_path) as gateway:
        process = psutil.Process(gateway.process.pid)

        def put(number):
            return gateway.request("PUT", f"/backups/{number}", bytes(2 * MIB)).status

        with ThreadPoolExecutor(32) as pool:
            assert set(pool.map(put, range(32))) == {200}
        wait_until(lambda: process.num_threads() == 1, 120)
        assert put("later") == 200


@pytest.mark.slow
def test_a_put_is_answered_only_after_its_file_and_its_name_are_synced(tmp_path):
    require("strace")
    trace = tmp_path / "trace"
    wrap = ["strace", "-D", "-f", "--seccomp-bpf", "-y", "-o", trace]
    wrap += ["-e", "trace=fsync,linkat,write,writev,sendmsg,sendto"]
    with run_gateway(tmp_path, wrap=wrap) as gateway:
        assert gateway.request("PUT", "/backups/new/folder/x", bytes(3 * MIB)).status == 200
        wait_until(lambda: "HTTP/1.1 200" in trace.read_text())
    steps = [
        r"fsync\(\d+<\S*/store>",
        r"fsync\(\d+<\S*/store/new>",
        r"fsync\(\d+<\S*/folder/#",
        r"linkat\(.*/folder/x",
        r"fsync\(\d+<\S*/new/folder>",
        "HTTP/1.1 200",
    ]
    assert re.search("(?s:.*?)".join(steps), trace.read_text())


@pytest.mark.slow
def test_killing_one_of_two_replicas_fails_no_backup(tmp_path, monkeypatch):
    (store := tmp_path / "store").mkdir()
    secret, killed = new_secret(), threading.Event()
    Repository.create(store / "site", secret).close()

    def back_up(number):
        (disk := tmp_path / f"disk{number}").write_bytes(noise(4 * MIB, number))
        with Repository.open("s3://backups/site", secret) as repo:
            return repo.backup(disk, budget=own_budget()).snapshot

    def kill_in_mid_upload(replica, uploaded):
        if uploaded > MIB and not killed.is_set():
            killed.set()
            (one, other)[replica].process.kill()

    with (
        run_gateway(tmp_path / "a", store=store, tenants=TENANTS) as one,
        run_gateway(tmp_path / "b", store=store, tenants=TENANTS) as other,
        Balancer([one.endpoint, other.endpoint], kill_in_mid_upload) as lb,
        ThreadPoolExecutor(4) as pool,
    ):
        one.configure(monkeypatch, "agent")
        monkeypatch.setenv("AWS_ENDPOINT_URL", lb.endpoint)
        snapshots = list(pool.map(back_up, range(4)))
    assert killed.is_set()
    with Repository.open(store / "site", secret) as repo:
        assert repo.verify(read_data=True, budget=own_budget()).ok
        for number, snapshot in enumerate(snapshots):
            repo.restore(snapshot, back := tmp_path / f"back{number}", budget=own_budget())
            assert back.read_bytes() == noise(4 * MIB, number)


@pytest.mark.slow
def test_it_does_not_start_on_a_store_that_ignores_put_if_absent(
    minio, s3_location, tmp_path, monkeypatch, capsys
):
    write_tenants(tenants := tmp_path / "tenants.toml", {})
    with S3Proxy(minio.endpoint) as proxy:
        proxy.hook = lambda request: (
            Reply(200) if (reply := request.forward()).status == 412 else reply
        )
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert main(["gateway", s3_location, "--tenants", str(tenants), "--listen", "0"]) == 1
    assert "ignores put-if-absent" in capsys.readouterr().err


@pytest.mark.slow
def test_a_store_that_refuses_a_crc_gets_an_md5_and_keeps_the_condition(
    minio, s3_location, monkeypatch
):
    def refuse_a_crc(request):
        if "x-amz-checksum-crc32" in request.headers and request.body:
            return s3_error(400, "InvalidArgument")
        return None

    with S3Proxy(minio.endpoint, refuse_a_crc) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with contextlib.closing(open_backend(s3_location)) as backend:
            backend.upload("a").commit(memoryview(b"first"), if_absent=True)
            with pytest.raises(ObjectExistsError):
                backend.upload("a").commit(memoryview(b"second"), if_absent=True)
    assert len(proxy.requests) == 3
    assert all({"content-md5", "if-none-match"} <= each.headers.keys() for each in proxy.requests)
