"""Quotas, rates, memory and time-outs."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
from aiohttp import web

from blockhaul.gateway.admission import Admission
from blockhaul.gateway.connections import Connections
from blockhaul.gateway.ledger import Ledger
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.tenants import Tenant
from blockhaul.runtime.buffers import KIB, MIB
from tests.gateway import wire
from tests.gateway.conftest import TENANTS
from tests.support.gateway import Reply, run_gateway, wait_until

pytestmark = pytest.mark.xdist_group("gateway")


def put(gateway, key, size, tenant=None):
    tenant = tenant or key.partition("/")[0]
    return gateway.request("PUT", f"/backups/{key}", bytes(size), tenant=tenant).outcome


def test_a_quota_counts_what_was_there_and_gives_back_what_is_deleted(any_gateway):
    gateway = any_gateway
    assert put(gateway, "small/old", 600 * KIB, "admin") == 200
    assert put(gateway, "small/new", 600 * KIB) == "QuotaExceeded"
    assert gateway.metric("used_bytes", tenant="small") == 600 * KIB
    assert put(gateway, f"small/marks/{'0' * 32}/1", 600 * KIB) == 200  # or nothing could be freed
    for name in ("old", f"marks/{'0' * 32}/1"):
        gateway.request("DELETE", f"/backups/small/{name}")
    assert [put(gateway, "small/new", 500 * KIB) for _ in range(3)] == [200] * 3
    assert gateway.metric("used_bytes", tenant="small") == 500 * KIB


def test_racing_puts_do_not_pass_a_quota_together(any_gateway):
    clients = [wire.begin_put(any_gateway, f"raced/{n}", 300 * KIB, "raced") for n in range(8)]

    def finish(client):
        with client:
            client.sendall(bytes(300 * KIB))
            return wire.reply_on(client).outcome

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(finish, clients))
    assert sorted(outcomes, key=str) == [200] * 3 + ["QuotaExceeded"] * 5


def test_a_tenant_over_its_rate_is_slowed_down_but_its_leases_pass(any_gateway, key):
    assert put(any_gateway, "slow/pack", 4 * MIB) == 200  # which takes it minutes to pay for
    assert {put(any_gateway, "slow/next", MIB) for _ in range(4)} == {"SlowDown"}
    assert any_gateway.request("GET", "/backups/slow/pack", tenant="slow").outcome == "SlowDown"
    assert put(any_gateway, "slow/lease", 100) == put(any_gateway, key, MIB) == 200


@pytest.fixture
def admission():
    with contextlib.closing(Ledger()) as ledger:
        yield Admission(ledger, 8 * MIB, most_waiting=4, patience=60)


def tenant(name, **limits):
    return Tenant(name, name, "secret", "", "maintain", **limits)


def test_a_rate_spaces_requests_out(admission, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    async def ask():
        for _ in range(4):
            await admission.pace(tenant("a", rate=MIB), 16 * MIB)

    monkeypatch.setattr("blockhaul.gateway.admission.time.monotonic", lambda: 1000.0)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(ask())
    assert waits == [15, 31, 47]


def test_shrinking_drops_free_buffers_and_keeps_those_that_are_lent(admission):
    async def borrow():
        return [await admission.borrow(tenant("a"), MIB - 1) for _ in range(4)]

    loans = asyncio.run(borrow())
    for loan in loans:
        loan.buffer[:] = b"x" * (MIB - 1)
    loans[0].give_back()
    loans[2].give_back()
    admission.shrink()
    assert [set(loan.buffer) for loan in loans] == [{0}, set(b"x"), {0}, set(b"x")]


def test_no_tenant_takes_all_buffers_and_the_one_that_holds_least_goes_first(admission):
    async def scene():
        greedy = [await admission.borrow(tenant("a"), MIB) for _ in range(6)]
        more = [asyncio.create_task(admission.borrow(tenant("a"), MIB)) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(S3Error, match="all in use"):  # it has its share of the queue too
            await admission.borrow(tenant("a"), MIB)
        await admission.borrow(tenant("b"), 2 * MIB)
        newcomer = asyncio.create_task(admission.borrow(tenant("c"), MIB))
        await asyncio.sleep(0)
        greedy[0].give_back()
        await newcomer
        assert not any(task.done() for task in more)
        assert admission.bytes_lent == 8 * MIB

    asyncio.run(scene())


def test_clients_that_wait_are_accepted_in_one_turn_of_the_loop_up_to_the_limit(monkeypatch):
    async def connect(self, client, context):
        with client:
            await asyncio.Event().wait()

    async def scene():
        connections = Connections(None, limit=8, timeout=60)
        accepting = asyncio.create_task(connections.accept(listener))
        await asyncio.sleep(0)
        assert connections.count == 8
        accepting.cancel()

    monkeypatch.setattr(Connections, "_connect", connect)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        listener.setblocking(False)
        for _ in range(12):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        asyncio.run(scene())


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    flags = ("--client-timeout", "2s", "--max-connections", 8)
    with run_gateway(tmp_path_factory.mktemp("impatient"), *flags, tenants=TENANTS) as gateway:
        yield gateway


@pytest.mark.slow
def test_stalled_clients_are_dropped(impatient):
    (impatient.store / "alice").mkdir()
    with (impatient.store / "alice/large").open("wb") as file:
        file.truncate(128 * MIB)
    with (
        wire.connect(impatient) as silent,
        wire.connect(impatient) as in_headers,
        wire.begin_put(impatient, "alice/stalled", MIB) as in_body,
        wire.begin(impatient, "GET", "/backups/alice/large", {}) as not_reading,
    ):
        in_headers.sendall(b"PUT /backups/alice/x HTTP/1.1\r\nhost: x")
        assert wire.reply_on(in_body).outcome == "RequestTimeout"
        assert wire.bytes_until_closed(silent) == wire.bytes_until_closed(in_headers) == 0
        wait_until(lambda: impatient.metric("requests_total", operation="get", code="ClientLeft"))
        assert wire.bytes_until_closed(not_reading) < 128 * MIB
    assert impatient.metric("buffer_bytes") == 0
    assert not (impatient.store / "alice/stalled").exists()


@pytest.mark.slow
def test_a_trickle_does_not_keep_a_request_alive(impatient):
    def is_refused():
        with contextlib.suppress(OSError):
            client.sendall(b"x")
        return impatient.metric("requests_total", tenant="admin", code="RequestTimeout")

    with wire.begin_put(impatient, "trickle", MIB, "admin") as client:
        wait_until(is_refused)


@pytest.mark.slow
def test_under_overload_requests_get_slow_down_and_others_are_served(tmp_path):
    flags = ("--memory", "8M", "--max-connections", 12, "--client-timeout", "10m")
    with run_gateway(tmp_path, *flags, tenants=TENANTS) as gateway, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(wire.connect(gateway)) for _ in range(12)]
        held = [stack.enter_context(wire.begin_put(gateway, f"alice/{n}", MIB)) for n in range(6)]
        assert wire.bytes_until_closed(idle[0]) == 0  # it made way
        headers = {"content-length": str(MIB)}
        waiting = [wire.begin(gateway, "PUT", f"/backups/alice/w{n}", headers) for n in range(3)]
        wait_until(lambda: gateway.metric("waiting_requests") == 3)
        assert put(gateway, "alice/one-too-many", MIB) == "SlowDown"
        assert put(gateway, "alice/lease", 100) == put(gateway, "other", MIB, "admin") == 200
        assert gateway.metric("connections") <= 12
        for client in held + waiting:
            with client:
                client.sendall(bytes(MIB))
                outcome = wire.reply_on(client).outcome
            assert outcome == 200 or (client in waiting and outcome == "SlowDown")


@pytest.mark.slow
def test_in_front_of_s3_an_object_must_fit_in_memory(s3_gateway, key):
    reply = s3_gateway.request("PUT", f"/backups/{key}", bytes(17 * MIB))
    assert reply.outcome == "EntityTooLarge"
    assert b"--memory" in reply.body


@pytest.mark.slow
def test_handshakes_that_never_end_make_way(tmp_path):
    flags = ("--max-connections", 8, "--client-timeout", "10m")
    with run_gateway(tmp_path, *flags, tls=True) as gateway, contextlib.ExitStack() as stack:
        silent = [stack.enter_context(wire.connect(gateway, tls=False)) for _ in range(8)]
        assert gateway.request("HEAD", "/backups").status == 200
        assert wire.bytes_until_closed(silent[0]) == 0


@pytest.mark.slow
def test_a_tls_connection_keeps_little_of_what_it_carried(tmp_path):
    def carry(connection):
        for method, body in (("PUT", bytes(2 * MIB)), ("GET", None)):
            connection.request(method, "/backups/a", body, gateway.sign(method, "/backups/a"))
            assert Reply.of(connection).status == 200

    def memory_after(count):
        for _ in range(count):
            carry(stack.enter_context(contextlib.closing(gateway.connect())))
        return psutil.Process(gateway.process.pid).memory_info().rss

    flags = ("--client-timeout", "10m")
    with run_gateway(tmp_path, *flags, tls=True) as gateway, contextlib.ExitStack() as stack:
        before = memory_after(8)
        assert (memory_after(32) - before) / 32 < 512 * KIB
        with wire.connect(gateway, tls=False) as plain:
            plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
            wire.bytes_until_closed(plain)
    assert "Traceback" not in gateway.messages


def request_with(headers):
    lines = (b"x-%d: %s\r\n" % (number, b"x" * 4000) for number in range(headers))
    return b"GET /healthz HTTP/1.1\r\nhost: x\r\n" + b"".join(lines) + b"\r\n"


@pytest.mark.parametrize(
    "data",
    [request_with(9), request_with(9)[:-2], request_with(0) * 5],
    ids=["whole", "unfinished", "pipelined"],
)
def test_too_much_of_headers_ends_the_connection(data):
    async def scene():
        connection, transport = Connections(None, limit=8, timeout=60)(), Mock()
        connection.transport = transport
        connection.data_received(data)
        assert transport.abort.called

    asyncio.run(scene())


def test_behind_a_slow_request_only_the_next_is_read_and_all_are_answered():
    async def handle(request):
        handled.append(request)
        await go_on.wait()
        return web.Response(text="done")

    async def scene():
        accepting = asyncio.create_task(Connections(handle, 8, 60).accept(listener))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(request_with(7))
        while not handled:
            await asyncio.sleep(0.001)
        writer.write(request_with(7) * 2)
        while handled[0].transport.is_reading():
            await asyncio.sleep(0.001)
        go_on.set()
        for _ in range(3):
            await reader.readuntil(b"done")
        writer.close()
        accepting.cancel()

    handled, go_on = [], asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        asyncio.run(asyncio.wait_for(scene(), 60))
