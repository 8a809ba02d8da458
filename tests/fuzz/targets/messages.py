"""What our own processes tell each other: the fleet, the control socket, children and metrics."""

import asyncio
import contextlib
import functools
import socket
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
from prometheus_client import generate_latest

from blockhaul import Budget
from blockhaul.cinder import engine as cinder_engine
from blockhaul.cinder import messages as cinder
from blockhaul.cli import control
from blockhaul.engine.mills import messages as mills
from blockhaul.engine.mills.parent import Line
from blockhaul.fleet import protocol, records
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.hub import exchange, paging
from blockhaul.fleet.routes import ROUTES
from blockhaul.fleet.spoke.jobs import Jobs
from blockhaul.fleet.spoke.journal import DirectoryJournal, Entry, Journal
from blockhaul.fleet.spoke.link import HubLink, Timing
from blockhaul.kubernetes.operator import manifests
from blockhaul.kubernetes.operator.kinds import SOURCE
from blockhaul.kubernetes.operator.snapshots import origin_of
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.observing import textfile
from tests.fuzz.peers import Peer, socket_with
from tests.fuzz.registry import saved, target

encode = msgspec.json.encode
TIME = datetime(2026, 1, 2, tzinfo=UTC)
RESULT = protocol.Result(snapshot="ab", time=TIME, size=1, seconds=0.5, stages={"read": 0.1})
REPORT = protocol.Report("job", 1, "succeeded", TIME, TIME, result=RESULT)
ORDER = protocol.Order("job", 1, protocol.Prune("main", protocol.Keep(last=1)))
REQUESTS = (
    protocol.Enrol("c" * 32, "site"),
    protocol.Inventory("s", sources=(protocol.Source("/a", "a", size=1, labels={"a": "b"}),)),
    protocol.Poll("s", 1, (protocol.Held("job", 1, protocol.Progress("disk", 1, 2)),)),
    REPORT,
    records.NewJobs((records.NewJob("restore", volume="a", target="b", paths=("/c",)),)),
)


def finished(coroutine):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(coroutine)


def request_target(message):
    def run(data):
        async def read():
            return data

        kind, request = type(message), SimpleNamespace(content_length=len(data), read=read)
        decoded = finished(exchange.body(request, kind))
        assert msgspec.json.decode(encode(decoded), type=kind) == decoded

    target(encode(message), name=f"hub-{type(message).__name__.lower()}", rounds=15)(run)


for each in REQUESTS:
    request_target(each)

KEY = {"name": str, "time": float, "id": int}


@target(msgspec.msgpack.encode(["é", 1.5, 7]), rounds=60)
def hub_cursor(data):
    row = SimpleNamespace(
        **dict(zip(KEY, paging._decoded(urlsafe_b64encode(data).decode(), KEY), strict=True))
    )
    assert paging._decoded(paging._encoded(row, KEY), KEY) == list(vars(row).values())


@target(encode(protocol.Orders((msgspec.Raw(encode(ORDER)),), (protocol.Attempt("job", 1),))))
def spoke_orders(data):
    class Link(HubLink):
        async def exchange(self, *_):
            return 200, data

    link = Link(None, ["https://hub.example"], "credential", Timing())
    orders = finished(link._ask(protocol.POLL, {}, protocol.Orders, 1, ""))
    jobs = Jobs(link, None, Journal(), Timing(), lambda work: work.close())
    jobs.slots = 1
    for order in orders.orders:
        jobs.accept(order)
    for attempt in orders.cancel:
        jobs.cancel(attempt)


@target(encode(Entry(ORDER, 1, REPORT, 1.5)))
def spoke_journal(data):
    if not DirectoryJournal(saved(data, "journal/a.json").parent).entries:
        raise BlockhaulError("it was passed over")


@functools.cache
def hub_client():
    return HubClient("http://127.0.0.1:1", "token")


@target(encode(records.Page([records.SharedRepository("a", "/b", 1, 0, None)], "next", 1)))
def admin_reply(data):
    route = next(route for route in ROUTES if route.name == "list-repositories")
    with contextlib.suppress(BlockhaulError):
        hub_client()._decode(route, 422, data)
    hub_client()._decode(route, 200, data)


@target('{"upload": 2048, "iops": null, "cpus": 0.5}', '{"read": 1e6}', rounds=40)
def control_socket(data):
    """Whatever is asked, the job's limits still work."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    waiting, budget = [(ours, None)], Budget(cpus=1, memory=128 * MIB)

    def accept():
        if not waiting:
            raise ConnectionAbortedError
        return waiting.pop()

    with ours, theirs:
        theirs.send(data)
        control._serve(SimpleNamespace(accept=accept), "backup", budget)
    assert budget.limits.outer is None
    assert budget.limits.pacers.keys() == control.limits_of(budget).keys()


def framed(message):
    return len(body := msgspec.msgpack.encode(message)).to_bytes(4) + body


@target(framed(mills.Hashed([bytes(32), None], mills.Spent(1.0, 0.5))), rounds=40)
def mill_reply(data):
    ours, theirs = socket_with(data)
    with ours, theirs:
        Line(ours, SimpleNamespace(wait=lambda: 1, kill=lambda: None, pid=0)).receive(mills.Hashed)


@target(cinder.line(cinder.Advanced(1, 2)) + cinder.line(cinder.Done("done", "ab", "{}")))
def cinder_event(data):
    child = SimpleNamespace(cause_of_death=lambda: "it ended")
    outcome, _ = cinder_engine._follow(child, Peer(data), cinder.Check(True), lambda _: True)
    if isinstance(outcome, cinder.Failed):
        raise BlockhaulError(f"it failed: {outcome.reason}")


MACHINE = {
    "domain": {"firmware": {"uuid": "a"}, "devices": {"interfaces": [{"macAddress": "b"}]}},
    "volumes": [{"dataVolume": {"name": "root"}}, {"persistentVolumeClaim": {"claimName": "c"}}],
}
VM = {"metadata": {"name": "vm", "labels": {"a": "b"}}, "spec": {"template": {"spec": MACHINE}}}
VM["spec"]["instancetype"] = {"revisionName": "d"}


ORIGIN = {"uid": "a", "mode": "Block", "capacity": 1, "storageClass": "b", "attachments": {}}
ORIGIN |= {"bases": ["c"], "beganEmpty": False, "isShared": False}


@target(encode(ORIGIN))
def snapshot_annotation(data):
    origin_of({"metadata": {"name": "a", "annotations": {SOURCE: data.decode(errors="replace")}}})


@target(encode(VM))
def vm_manifest(data):
    manifests.restored_vm(manifests.read(data.decode(errors="replace")), "new", {"root": "e"})


@target(
    'blockhaul_store_requests_total{verb="put",outcome="ok",textfile="a"} 3.0\n'
    'blockhaul_store_request_duration_seconds_bucket{verb="put",le="0.5"} 1.0\n'
)
def metrics_file(data):
    """What is kept of it can be written again."""
    series = textfile._parse(data)
    found = textfile.families(series, textfile="a")
    generate_latest(SimpleNamespace(collect=lambda: found))
