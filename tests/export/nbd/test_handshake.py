import errno
import struct

import pytest

from blockhaul import UsageError
from blockhaul.runtime.buffers import KIB, MIB
from tests.export.nbd.rig import (
    ABORT,
    ACK,
    EXPORT_NAME,
    GO,
    INFO,
    INVALID,
    LIST,
    LIST_CONTEXTS,
    POLICY,
    SET_CONTEXTS,
    STARTTLS,
    STATUS,
    STRUCTURED,
    UNKNOWN,
    UNSUPPORTED,
    MemoryDisk,
    contexts,
    export,
    option,
    string,
)

ALLOCATION = "base:allocation"


@pytest.fixture
def client(rig):
    rig.serve({"a": MemoryDisk(KIB, {0: b"a"}), "é": MemoryDisk(MIB, {0: b"e"}, read_only=True)})
    return rig.dial().greet()


def test_exports_are_listed_described_and_chosen(client):
    assert client.option(LIST) == [(2, string("a")), (2, string("é")), (ACK, b"")]
    assert client.option(INFO, export("é", 1, 999)) == [
        (3, struct.pack(">HQH", 0, MIB, 0x103)),
        (3, struct.pack(">HIII", 3, 1, 4 * KIB, 32 * MIB)),
        (3, "\0\1é".encode()),
        (ACK, b""),
    ]
    assert client.option(GO, export("a"))[0] == (3, struct.pack(">HQH", 0, KIB, 0x16D))
    assert client.read(0, 1) == b"a"


@pytest.mark.parametrize(
    ("number", "payload", "verdict"),
    [
        (11, b"", UNSUPPORTED),
        (2**32 - 1, bytes(64 * KIB), UNSUPPORTED),
        (STARTTLS, b"", POLICY),
        (LIST, b"x", INVALID),
        (STRUCTURED, b"x", INVALID),
        (GO, b"", INVALID),
        (GO, export("a") + b"x", INVALID),
        (GO, export("a", 1)[:-1], INVALID),
        (GO, export("a" * 4097), INVALID),
        (GO, export("b"), UNKNOWN),
        (GO, export(b"\xff"), UNKNOWN),
        (GO, export(""), UNKNOWN),  # there are two
        (SET_CONTEXTS, contexts("a", ALLOCATION), INVALID),
        (LIST_CONTEXTS, contexts("b"), UNKNOWN),
        (LIST_CONTEXTS, string("a") + b"\xff" * 4, INVALID),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_a_refused_option_leaves_the_handshake_going(client, number, payload, verdict):
    assert client.verdict(number, payload) == verdict
    assert client.go("é").read(0, 1) == b"e"


def test_only_the_allocation_is_a_context(client):
    def names(number, *queries):
        return [
            body[4:].decode() for _, body in client.option(number, contexts("a", *queries))[:-1]
        ]

    client.option(STRUCTURED)
    assert names(LIST_CONTEXTS) == names(LIST_CONTEXTS, "base:") == [ALLOCATION]
    assert names(SET_CONTEXTS, "qemu:x", ALLOCATION, ALLOCATION) == [ALLOCATION]
    assert (
        names(LIST_CONTEXTS, "qemu:") == names(SET_CONTEXTS) == names(SET_CONTEXTS, "base:") == []
    )


@pytest.mark.parametrize("later", [contexts("a"), contexts("é", ALLOCATION), b"malformed"])
def test_only_the_last_choice_of_contexts_counts_and_for_its_own_export(client, later):
    client.option(STRUCTURED)
    client.option(SET_CONTEXTS, contexts("a", ALLOCATION))
    client.option(SET_CONTEXTS, later)
    client.option(GO, export("a"))
    assert client.call(STATUS, 0, KIB).error == errno.EINVAL


@pytest.mark.parametrize(("flags", "padding"), [(0, 124), (1, 124), (3, 0)])
def test_an_old_client_chooses_by_name(rig, flags, padding):
    rig.serve(MemoryDisk(KIB, {0: b"old"}))
    client = rig.dial().greet(flags)
    client.send(option(EXPORT_NAME))
    assert client.take(10 + padding) == struct.pack(">QH", KIB, 0x16D) + bytes(padding)
    assert client.read(0, 3) == b"old"


def test_an_unknown_name_is_logged_as_plain_text(rig, client):
    client.send(option(EXPORT_NAME, b"\x1b[2J\xff"))
    assert client.rest() == b""
    rig.warned(r"'\x1b[2J\udcff', which is not exported")


def test_an_abort_is_acknowledged(rig, client):
    assert client.verdict(ABORT) == ACK
    assert (client.rest(), rig.warnings) == (b"", [])


@pytest.mark.parametrize("name", ["a\0", "\udcff", "é" * 2049], ids=["NUL", "bytes", "long"])
def test_a_name_that_no_client_could_ask_for_is_refused(rig, name):
    with pytest.raises(UsageError, match="cannot name an export"):
        rig.serve({name: MemoryDisk(KIB)})
