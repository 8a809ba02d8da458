"""Whatever a server or the fabric does to a transfer, the object ends up whole."""

import contextlib
import os
import time

import pytest

from blockhaul.rdma.fabric.client import FabricTransport
from blockhaul.rdma.fabric.endpoint import Endpoint
from blockhaul.rdma.wire import REPLY, TOKEN, TRANSFERRED
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import (
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    StoreFullError,
)
from blockhaul.runtime.job import Job
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.stores.base import Placement
from blockhaul.stores.location import open_store
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from blockhaul.stores.s3 import rdma_choice
from blockhaul.stores.throttled import ThrottledStore
from tests.rdma.rig import WITH_GATEWAY, Link
from tests.support.s3_proxy import DROP, Reply, first, s3_error

pytestmark = WITH_GATEWAY
DATA = os.urandom(MIB)
in_each_mode = pytest.mark.parametrize("mode", ["auto", "require"])


@pytest.fixture
def mode():
    return "auto"


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def store(gateway, proxy, job, mode):
    """Both its probes have passed."""
    backend = open_store(gateway.location(), 60, Rdma(mode, transport="ofi-tcp"))
    backend.put("first", DATA)
    backend.get_into("first", 0, memoryview(bytearray(MIB)))
    proxy.requests.clear()
    with contextlib.closing(backend):
        yield RetryingStore(ThrottledStore(backend, job), job, RetryPolicy(faults=60), reached=True)


@contextlib.contextmanager
def unprobed(gateway, job, rdma):
    with contextlib.closing(open_store(gateway.location(), 60, rdma)) as backend:
        yield ThrottledStore(backend, job)


def by_rdma(hook, count=1):
    limited = first(count, hook)
    return lambda request: limited(request) if TOKEN in request.headers else None


def tokens_sent(proxy):
    return sum(TOKEN in request.headers for request in proxy.requests)


def storing(gateway, content, reply):
    """As a server does that stores something else than it was lent."""

    def hook(request):
        assert gateway.request("PUT", request.target, content).status == 200
        return reply

    return hook


def read(store, name):
    buffer = bytearray(MIB)
    return buffer[: store.get_into(name, 0, memoryview(buffer))]


def test_large_payloads_go_by_rdma_after_one_probe_and_small_ones_do_not(store, proxy, job):
    for name, data in (("large", DATA), ("small", DATA[:KIB])):
        store.put(name, data, if_absent=True)
        assert store.get_into(name, 0, memoryview(bytearray(len(data)))) == len(data)
    assert [(each.size, TOKEN in each.headers) for each in proxy.requests] == [
        *[(0, True)] * 2,
        *[(KIB, False), (0, False)],
    ]
    assert job.rdma == RdmaUse(("ofi-tcp",), MIB, MIB, 0)


@in_each_mode
@pytest.mark.parametrize("reply", [Reply(200), DROP], ids=["200", "lost"])
@pytest.mark.parametrize("if_absent", [True, False])
def test_the_empty_object_of_a_server_that_ignores_the_token_is_replaced(
    store, gateway, proxy, reply, if_absent
):
    proxy.hook = by_rdma(storing(gateway, b"", reply))
    store.put("pack", DATA, if_absent=if_absent)
    assert store.get("pack") == DATA


def test_an_empty_object_that_cannot_be_replaced_fails_the_put_each_time(store, gateway, proxy):
    trap = by_rdma(storing(gateway, b"", Reply(200)))

    def never_overwrite(request):
        if request.method == "PUT" and "if-none-match" not in request.headers:
            return s3_error(403, "AccessDenied")
        return trap(request)

    proxy.hook = never_overwrite
    for _ in range(2):
        with pytest.raises(StoreError, match="AccessDenied"):
            store.put("pack", DATA, if_absent=True)


@in_each_mode
@pytest.mark.parametrize(
    "headers",
    [{TRANSFERRED: "5"}, {TRANSFERRED: str(MIB), "x-amz-checksum-crc32": "AAAAAA=="}, {}],
    ids=["short", "checksum", "silent"],
)
def test_a_damaged_object_is_replaced(store, gateway, proxy, job, headers):
    proxy.hook = by_rdma(storing(gateway, DATA[::-1], Reply(200, {REPLY: "200", **headers})))
    store.put("pack", DATA, if_absent=True)
    assert store.get("pack") == DATA
    assert job.rdma == RdmaUse(fallbacks=1)


@pytest.mark.parametrize(
    ("storage_class", "stored"), [(None, DATA[::-1]), ("STANDARD", DATA[:5])], ids=["hot", "cold"]
)
def test_a_new_pack_whose_reply_was_lost_is_checked(store, gateway, proxy, storage_class, stored):
    store.place(lambda name: Placement(storage_class, is_unique=True))
    proxy.hook = by_rdma(storing(gateway, stored, DROP))
    store.put("pack", DATA, if_absent=True)
    assert store.get("pack") == DATA


def test_a_put_with_no_checksum_in_its_reply_is_read_back_and_kept(store, proxy, job):
    def without_proof(request):
        return Reply(request.forward().status, {REPLY: "200"})

    proxy.hook = by_rdma(without_proof)
    store.put("pack", DATA, if_absent=True)
    assert [request.method for request in proxy.requests] == ["PUT", "HEAD", "GET"]
    assert job.rdma == RdmaUse(("ofi-tcp",), MIB)


@in_each_mode
def test_a_rivals_object_is_left_alone(store, gateway, proxy):
    proxy.hook = by_rdma(storing(gateway, b"rival", s3_error(500, "RDMATransferFailed")))
    with pytest.raises(ObjectExistsError):
        store.put("pack", DATA, if_absent=True)
    assert store.get("pack") == b"rival"


@in_each_mode
def test_answers_about_objects_and_load_are_not_held_against_rdma(store, proxy, job):
    with pytest.raises(ObjectMissingError):
        read(store, "absent")
    with pytest.raises(ObjectExistsError):
        store.put("first", DATA, if_absent=True)
    assert store.get_into("first", MIB, memoryview(bytearray(MIB))) == 0
    proxy.hook = by_rdma(lambda request: s3_error(503, "SlowDown"))
    store.put("pack", DATA)
    assert (job.rdma, job.warnings) == (RdmaUse(("ofi-tcp",), MIB), ())


@in_each_mode
@pytest.mark.parametrize("direction", ["put", "get"])
def test_a_link_that_is_cut_in_mid_transfer_loses_nothing(store, job, mode, direction, monkeypatch):
    link, lend = Link(MIB // 2), Endpoint.lend
    store.close()  # an endpoint takes no second connection from the same peer

    @contextlib.contextmanager
    def lend_through_the_link(*arguments, **options):
        with lend(*arguments, **options) as token:
            yield link.reroute(token)

    monkeypatch.setattr(Endpoint, "lend", lend_through_the_link)
    with contextlib.closing(link):
        if direction == "put":
            store.put("pack", DATA, if_absent=True)
            assert store.get("pack") == DATA
        else:
            assert read(store, "first") == DATA
    assert link.spent.is_set()
    moved = job.rdma.bytes_uploaded + job.rdma.bytes_downloaded
    assert (moved, job.rdma.fallbacks) == ((0, 1) if mode == "auto" else (MIB, 0))
    assert mode == "require" or "go on over HTTP" in job.warnings[0]


def test_after_a_failure_rdma_rests_and_is_then_tried_again(store, proxy, job, monkeypatch):
    proxy.hook = by_rdma(lambda request: s3_error(500, "RDMATransferFailed"))
    monkeypatch.setattr(rdma_choice, "FIRST_REST", 1000)
    for _ in range(3):
        assert read(store, "first") == DATA
    assert tokens_sent(proxy) == 1
    later = time.monotonic() + 1000
    monkeypatch.setattr(rdma_choice, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert read(store, "first") == DATA
    assert job.rdma == RdmaUse(("ofi-tcp",), 0, MIB, 1)


def test_a_server_that_takes_tokens_only_for_reads_gets_no_real_put(gateway, proxy):
    ignoring = storing(gateway, b"", Reply(200))
    proxy.hook = lambda r: ignoring(r) if r.method == "PUT" and TOKEN in r.headers else None
    with contextlib.closing(
        open_store(gateway.location(), 60, Rdma("auto", transport="ofi-tcp"))
    ) as store:
        for name in ("a", "b"):
            store.put(name, DATA, if_absent=True)
        assert read(store, "a") == DATA
        assert [(found.name, found.size) for found in store.list_sorted("")] == [
            ("a", MIB),
            ("b", MIB),
        ]
    lent = [
        (each.method, "/probes/" in each.path) for each in proxy.requests if TOKEN in each.headers
    ]
    assert lent == [("PUT", True), ("GET", False), ("GET", False)]


@pytest.mark.parametrize("passing", [0, 1], ids=["probe", "transfer"])
@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_slow_down_that_lasts_and_is_only_for_rdma_ends_in_http(
    gateway, proxy, job, monkeypatch, method, passing
):
    def refuse(request):
        if TOKEN in request.headers and request.method == method:
            refusable.append(request)
            return s3_error(503, "SlowDown") if len(refusable) > passing else None
        return None

    refusable, proxy.hook = [], refuse
    monkeypatch.setattr(rdma_choice, "LONGEST_BUSY", 0)
    with unprobed(gateway, job, Rdma("auto", transport="ofi-tcp")) as store:
        store.put("pack", DATA, if_absent=True)
        assert read(store, "pack") == DATA
    assert ["SlowDown" in warning for warning in job.warnings] == [True]


@in_each_mode
def test_a_store_that_is_full_at_the_probe_says_so_and_is_probed_again(gateway, proxy, job, mode):
    proxy.hook = by_rdma(lambda request: s3_error(507, "QuotaExceeded"))
    with unprobed(gateway, job, Rdma(mode, transport="ofi-tcp")) as store:
        with pytest.raises(StoreFullError):
            store.put("pack", DATA)
        store.put("pack", DATA)
    assert job.rdma == RdmaUse(("ofi-tcp",), MIB)


def test_a_server_that_ignores_the_offset_fails_the_probe(gateway, job, monkeypatch):
    get = FabricTransport.get
    monkeypatch.setattr(FabricTransport, "get", lambda self, to, _, into: get(self, to, 0, into))
    with unprobed(gateway, job, Rdma("auto", transport="ofi-tcp")) as store:
        store.put("pack", DATA)
        assert store.get_into("pack", 7, memoryview(found := bytearray(MIB - 7))) == MIB - 7
    assert found == DATA[7:]
    assert "other bytes arrived" in job.warnings[0]


def test_an_address_that_no_device_has_is_named_in_a_warning(gateway, job, monkeypatch):
    for module in ("stores.rdma", "stores.s3.rdma_choice"):
        monkeypatch.setattr(f"blockhaul.{module}.has_rdma_device", lambda: True)
    with unprobed(gateway, job, Rdma(address="127.0.0.9")) as store:
        store.put("pack", DATA)
    assert "no active port at 127.0.0.9" in job.warnings[0]
