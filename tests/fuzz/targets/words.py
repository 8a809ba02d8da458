"""What users type: quantities, dates, patterns, locations and sources."""

import contextlib
import math
import socket
from datetime import UTC, datetime
from unittest import mock

from blockhaul.api.settings import anchored
from blockhaul.cli import arguments
from blockhaul.engine.catalog import end_of
from blockhaul.engine.files.selection import tree_path
from blockhaul.engine.verify_packs import Share
from blockhaul.fleet.address import checked_url
from blockhaul.fleet.hub.windows import Window
from blockhaul.fleet.timetable import Timetable
from blockhaul.kubernetes.operator.manifests import quantity
from blockhaul.runtime import addresses, units
from blockhaul.stores.classes import parse_class
from blockhaul.stores.s3.settings import split_location
from blockhaul.stores.s3.transport import split_url
from blockhaul.volumes.ebs import spelling
from blockhaul.volumes.locator import names_for
from blockhaul.volumes.lvm.inventory import parse_locator
from blockhaul.volumes.nbd.uri import parse_uri
from blockhaul.volumes.rbd.settings import EarlyArguments
from blockhaul.volumes.rbd.spec import Spec
from tests.fuzz.registry import target, typed
from tests.fuzz.targets.repository import PRUNED, Copy

NOW = datetime(2026, 3, 28, 23, 30, tzinfo=UTC)  # the clocks of Europe are about to change


def word_target(name, parse, *seeds, holds=lambda value: True, **options):
    def run(data):
        assert holds(parse(typed(data)))

    target(*seeds, name=name, **{"rounds": 60} | options)(run)


def is_amount(value):
    return 0 <= value < math.inf


word_target("size", units.parse_size, "1.5G", "256 KiB", holds=is_amount)
word_target("rate", units.parse_rate, "20MiB/s", "100Mbit/s", "off", holds=lambda rate: rate > 0)
word_target("iops", units.parse_iops, "500", "off", holds=lambda rate: rate > 0)
word_target("cpus", units.parse_cpus, "0.5", "0-3,8")
word_target("duration", units.parse_duration, "1d12h", "0.5 s", holds=is_amount)
word_target("percent", units.parse_percent, "5.5%", holds=is_amount)
word_target("share", Share.parse, "10%", "2/7", holds=lambda share: share.part <= share.parts)
word_target("quantity", quantity, "10Gi", "1.5e9", "100m", holds=is_amount)
word_target("storage-class", parse_class, "glacier-ir")
word_target("date", end_of, "2026-03-01", "2026-03-01t10:00:00.5+01:00", "2026-W10-1")
word_target("time-zone", units.parse_zone, "Europe/Berlin", rounds=20)
word_target("tree-path", tree_path, "/a/./b/", holds=lambda path: b".." not in path.split(b"/"))
word_target("s3-location", split_location, "s3://bucket/a/é/")
word_target(
    "endpoint", lambda text: split_url(text, "it").port, "https://[::1]:9000/a", "http://a.b"
)
word_target("hub-url", checked_url, "https://hub.example:8420/a", "http://[::1]:1")
word_target("ceph-arguments", EarlyArguments.parse, "--id a --cluster=b -c /c -n client.d")
word_target("lvm-source", parse_locator, "lvm:vg-0/root")
word_target("ebs-source", spelling.parse_source, "ebs:snap-0a1", "ebs:vol-0a1")
word_target(
    "ebs-target",
    spelling.parse_target,
    "ebs:new?description=a%20b&tag=k=v&write-zeros=true"
    "&kms-key=arn:aws:kms:us-east-1:111122223333:key/a-1",
)
word_target(
    "rbd-source",
    Spec.parse,
    "rbd:pool/space/image@snap",
    holds=lambda spec: Spec.parse(spec.locator) == spec and spec.identity,
)
word_target(
    "nbd-uri",
    parse_uri,
    "nbds://[::1]:10810/a%20b?tls-hostname=h&tls-certificates=/c&x-timeout=1.5",
    "nbd+unix:///disk?socket=/run/a&x-dirty-bitmap=b",
    "nbd://host.example/",
    holds=lambda uri: uri.identity and parse_uri(uri.label).export == uri.export,
)


@target("qcow2:a/b.qcow2", "qmp:a.sock#disk", "nbd+unix:///?socket=a", "~/a", rounds=60)
def locator(data):
    names_for(anchored(typed(data), "/srv/[a]", is_pattern=True))


@contextlib.contextmanager
def numbers_only():
    """No name is looked up."""
    real = socket.getaddrinfo

    def look_up(*words, **options):
        return real(*words, **options, flags=socket.AI_NUMERICHOST)

    with mock.patch("socket.getaddrinfo", look_up):
        yield


@target("127.0.0.1:4420", "[::1]:0", "./a.sock", "10809", rounds=60)
def listen_address(data):
    with numbers_only():
        address = addresses.parse_address(typed(data))
        assert addresses.parse_address(addresses.address_text(address)) == address


@target("192.0.2.0/24", "fe80::1%eth0", rounds=60)
def network(data):
    addresses.parse_networks([typed(data)])


def selector_seeds():
    snapshot = Copy(PRUNED).snapshot("volume")
    return [snapshot.key.id[:8], f"{snapshot.record.name}@2200-01-01 10:00", snapshot.record.name]


@target(selector_seeds, slow=True, rounds=60)
def selector(data):
    Copy(PRUNED).open().find(typed(data))


SCHEDULES = "30 2 * * 1-5\nEurope/Berlin", "*/15 0,12 L jan-mar *\nUTC", "@daily\nAsia/Kathmandu"


@target(*SCHEDULES, "5 0 2 * * sun#2\nUTC", slow=True, rounds=100, memory=16 << 20)
def schedule(data):
    cron, _, zone = data.decode(errors="replace").partition("\n")
    assert Timetable(cron, zone).after(NOW) > NOW


@target("22:00-06:00", "2:30 - 24:00", rounds=60)
def hub_window(data):
    start, end = Window.parse(typed(data), "Europe/Berlin").span(NOW.timestamp())
    assert NOW.timestamp() <= start < end


@target(
    "backup\n-r\nrepo\n--limit-upload\n20MiB/s\n--cpus=0-3\n--compression\n3\n--\n/dev/a",
    "forget\n--keep-last\n3\n--keep-within=26h",
    "verify\n--read-data\n2/7\n--json",
    "export\nlatest\n--nvme\n4420\n--block-size\n4096",
    "fleet\njobs\n--json",
    slow=True,
    rounds=8,
)
def command_line(data):
    try:
        with contextlib.redirect_stdout(None):
            arguments.parse(typed(data).replace("\0", "").split("\n"))
    except SystemExit as end:
        status = end.code
        assert status == 0  # --help
