"""Tokens and headers, and what a server makes of bad ones."""

import pytest

from blockhaul.rdma.errors import RequestError, UnavailableError
from blockhaul.rdma.server import RdmaServer
from blockhaul.rdma.wire import FabricToken, Prepare, RcToken, rc_checksum
from blockhaul.runtime.errors import UsageError

GID = bytes(10) + b"\xff\xff\x0a\x00\x00\x01"
PREPARE = Prepare("GET", "bucket", "a b/ü?%", 5, 7, RcToken(0x11, GID, 1), 0xABC, 0xDEF)


def test_a_fabric_token_has_its_six_fields():
    token = FabricToken(0x7F00, 0x10, "verbs;ofi_rxm", b"\x02\x00", 0x1F)
    assert str(token) == "7f00:10:ofi1:verbs;ofi_rxm:0200:1f"
    assert FabricToken.parse(str(token)) == token


def test_an_rc_token_has_its_fields_at_their_offsets():
    raw = bytes.fromhex(str(RcToken(0x010203, GID, 2, 0x0405)))
    assert raw == b"\x01\x03\x02\x01\x00" + GID + bytes(20) + b"\x02\x05\x04"


def test_the_checksum_is_that_of_nvme():
    assert rc_checksum(b"123456789") == "CRC64NVME rosUhgp5mIg="  # 0xae8b14860a799888


def test_a_prepare_comes_back_from_its_headers():
    assert PREPARE.headers()["x-amz-rdma-target"] == "/bucket/a%20b/%C3%BC%3F%25"
    assert Prepare.parse(PREPARE.headers()) == PREPARE


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("size", size) for size in ("0", "-1", "2147483648", "1e3", "٣", "9" * 5000)),
        *(("target", path) for path in ("/bucket", "b/key", "/b/key?partNumber=1", "/b/%ff")),
        *(("token", token) for token in ("00" * 44, "01" * 43, "zz" * 44)),
        *((field, "") for field in ("op", "target", "size", "psn", "cookie", "token")),
        ("op", "DELETE"),
        ("op", "PUT"),  # with an offset
        ("psn", "000000"),
        ("psn", "1000000"),
        ("cookie", "0x1"),
    ],
    ids=lambda text: text[:12],
)
def test_a_malformed_prepare_is_refused(field, value):
    with pytest.raises(ValueError, match=r"x-amz-rdma-|token|decode"):
        Prepare.parse(PREPARE.headers() | {f"x-amz-rdma-{field}": value})


def test_a_server_with_no_transport_declines_both_forms():
    server = RdmaServer([])
    assert server.window("0:10:ofi1:tcp:0200:1", "127.0.0.1") is None
    assert server.window("7f0000000000:100000:1a2b:0:4d2:0:0", "127.0.0.1") is None  # NVIDIA's
    with pytest.raises(RequestError) as refused:
        server.read_prepare(PREPARE.headers(), "127.0.0.1")
    assert refused.value.status == 501
    assert refused.value.headers == {"x-amz-rdma-protocol-status": "unsupported"}


@pytest.mark.parametrize(
    "token",
    [
        "0:10:ofi1:tcp:0200",
        "0:10:ofi1:tcp:020:1",
        "0:10:ofi1:tcp::1",
        "-1:10:ofi1:tcp:0200:1",
        "ffffffffffffffff:2:ofi1:tcp:0200:1",
        f"0:10:ofi1:tcp:{'00' * 193}:1",
    ],
    ids=range(6),
)
def test_a_malformed_token_is_a_bad_request(token):
    with pytest.raises(RequestError) as refused:
        RdmaServer([]).window(token, "127.0.0.1")
    assert (refused.value.status, refused.value.code) == (400, "InvalidRDMAToken")


def test_wrong_settings_of_a_server_are_named():
    with pytest.raises(UsageError, match="no RDMA transport 'dc'"):
        RdmaServer(["dc"])
    with pytest.raises(UsageError, match="not an IP address"):
        RdmaServer([], address="eth0")
    with pytest.raises(UsageError, match="cannot allow 'all'"):
        RdmaServer([], peers=["all"])
    with pytest.raises(UnavailableError, match="cannot serve hipobj-rc-v2: "):
        RdmaServer(["hipobj-rc-v2"], address="127.0.0.9")
