"""The routes of hipobj-rc-v2, which name their key in a header and take two requests."""

import contextlib
import sys
from pathlib import Path

import psutil
import pytest

from blockhaul.rdma.wire import CANCEL_PATH, PREPARE_PATH, READY_PATH, Prepare, RcToken, rc_headers
from blockhaul.runtime.buffers import MIB
from tests.gateway.conftest import TENANTS
from tests.support.gateway import Reply, run_gateway, wait_until

pytestmark = [pytest.mark.xdist_group("gateway"), pytest.mark.slow]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    wrap = [sys.executable, "-P", Path(__file__).with_name("idle_verbs.py")]
    flags = ("--rdma-transport", "hipobj-rc-v2", "--processes", 2)
    with run_gateway(tmp_path_factory.mktemp("rc"), *flags, tenants=TENANTS, wrap=wrap) as running:
        yield running


def preparing(op, key, size=MIB):
    return Prepare(op, "backups", key, size, 0, RcToken(7, bytes(16), 1), 1, 1).headers()


def following(prepared):
    session = prepared.headers["x-amz-rdma-session"]
    return rc_headers(session=session, cookie="1", qpn="7", mr_addr="1", mr_rkey="1")


def transfer(gateway, op, key, tenant, size=MIB):
    reply = gateway.request("POST", PREPARE_PATH, None, preparing(op, key, size), tenant)
    if reply.status == 200:
        reply = gateway.request("POST", READY_PATH, None, following(reply), tenant)
    return reply.outcome


def test_sessions_obey_prefixes_roles_and_limits(gateway):
    gateway.request("PUT", "/backups/site/probes/a", b"first")
    for op, key, tenant, outcome in [
        ("GET", "site/probes/a", "agent", 200),
        ("GET", "site/probes/b", "agent", "NoSuchKey"),
        ("GET", "site/probes/a", "alice", "AccessDenied"),
        ("GET", "alice/../site/probes/a", "alice", "InvalidArgument"),
        ("PUT", "site/probes/a", "agent", "PreconditionFailed"),
        ("PUT", f"site/marks/{'0' * 32}/1", "agent", "AccessDenied"),
        ("PUT", "alice/a", "alice-reads", "AccessDenied"),
    ]:
        assert transfer(gateway, op, key, tenant) == outcome, (op, key, tenant)
    assert transfer(gateway, "PUT", "small/a", "small", 2 * MIB) == "QuotaExceeded"
    assert transfer(gateway, "PUT", "alice/a", "alice", 1 << 30) == "EntityTooLarge"
    assert (gateway.store / "site/probes/a").read_bytes() == b"first"
    wait_until(lambda: gateway.metric("buffer_bytes") == 0)


def test_a_session_outlasts_its_connection_and_stores_no_one_elses_bytes(gateway, key):
    def ask(connection, method, target, headers, body=None, tenant="alice"):
        connection.request(method, target, body, gateway.sign(method, target, headers, tenant))
        return Reply.of(connection)

    with contextlib.ExitStack() as stack:
        connections = []
        for other in psutil.Process(gateway.process.pid).children():  # one to each process
            other.suspend()
            try:
                wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
                connections.append(stack.enter_context(contextlib.closing(gateway.connect())))
                ask(connections[-1], "PUT", "/backups/private", {}, b"p" * MIB, "admin")
            finally:
                other.resume()
        first, second = connections
        ready = following(ask(first, "POST", PREPARE_PATH, preparing("PUT", key)))
        ask(second, "POST", CANCEL_PATH, ready, tenant="admin")
        assert ask(second, "POST", READY_PATH, ready, tenant="admin").status == 404
        reply = ask(second, "POST", READY_PATH, ready)
        assert (reply.status, reply.headers["x-amz-rdma-bytes-transferred"]) == (200, str(MIB))
    assert (gateway.store / key).read_bytes() == bytes(MIB)
