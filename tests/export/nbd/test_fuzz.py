"""Seeded damage to valid traffic. The only fault that may come of it is a ProtocolError."""

import contextlib
import random
import socket
import struct
from collections import Counter

import pytest

from blockhaul.runtime.buffers import KIB
from blockhaul.wire import nbd
from blockhaul.wire.nbd_options import Negotiation, Offer, Step, Terms
from blockhaul.wire.nbd_requests import refusal, status_reply
from tests.export.nbd import rig as wire
from tests.export.nbd.rig import MemoryDisk, contexts, export, option, request
from tests.support.volumes import noise

SIZE = 64 * KIB
EDGES = [0, 1, 4096, 4097, SIZE - 1, SIZE, SIZE + 1, 2**25, 2**25 + 1, 2**31, 2**32 - 1]
OPTIONS = [
    (wire.LIST, b""),
    (wire.STARTTLS, b""),
    (wire.INFO, export("disk", 1, 3)),
    (wire.STRUCTURED, b""),
    (wire.LIST_CONTEXTS, contexts("", "base:")),
    (wire.SET_CONTEXTS, contexts("disk", "qemu:x", "base:allocation")),
    (wire.GO, export("disk")),
]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at = rng.randint(0, len(data))
        cut, put = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([rng.randrange(12)])),
                (4, struct.pack(">I", rng.choice(EDGES))),
                (rng.randint(1, 9), b""),
                (0, rng.randbytes(rng.randint(1, 9))),
            ]
        )
        data[at : at + cut] = put
    return bytes(data)


def some_request(rng):
    command, flags = rng.choice([0, 1, 3, 4, 6, 7]), rng.choice([0, 0, 0, 1, 2, 8])
    offset, length = rng.randrange(SIZE), rng.choice([1, 512, 4096])
    payload = rng.randbytes(length % 100 + 1) if command == wire.WRITE else b""
    return request(command, offset, len(payload) or length, flags, rng.getrandbits(64)) + payload


def test_any_option_gets_whole_replies_and_none_gets_past_tls():
    outcomes = Counter()
    for seed in range(1500):
        rng = random.Random(seed)
        awaits_tls = rng.random() < 0.3
        negotiation = Negotiation(b"\0\0\0\3", {"disk": Offer(SIZE, True)}, tls=awaits_tls)
        for number, payload in rng.choices(OPTIONS, k=6):
            number = number if rng.random() < 0.9 else rng.randint(2, 12)
            replies, step = negotiation.answer(number, damaged(rng, payload))
            kinds = []
            while replies:
                header = nbd.OptionReply.decode(replies[:20])
                assert (header.option, header.length <= len(replies) - 20) == (number, True)
                kinds.append(header.kind)
                replies = replies[20 + header.length :]
            assert [kind == wire.ACK or kind >> 31 for kind in kinds].index(True) == len(kinds) - 1
            if awaits_tls and number not in (wire.STARTTLS, wire.ABORT):
                assert (kinds, step) == ([wire.TLS_REQUIRED], Step.READ_OPTION)
            awaits_tls &= step != Step.START_TLS
            outcomes[kinds[-1]] += 1
            if isinstance(step, Terms):
                assert (step[:3], kinds[-1]) == (("disk", SIZE, True), wire.ACK)
                break
    assert len(outcomes) == 6


def test_any_request_that_stands_is_within_the_export():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(8000):
        terms = Terms("", SIZE, *(rng.random() < 0.5 for _ in range(3)))
        try:
            asked = nbd.Request.decode(damaged(rng, some_request(rng)[:28]))
            failure = refusal(asked, terms)
        except nbd.ProtocolError:
            outcomes["dropped"] += 1
            continue
        outcomes[failure and failure.error] += 1
        if not failure and asked.command != wire.FLUSH:
            assert asked.offset < asked.offset + asked.length <= SIZE
            assert asked.command in ((0, 7) if terms.read_only else (0, 1, 4, 6, 7))
    assert len(outcomes) == 5


def test_a_status_agrees_with_any_extents():
    rng = random.Random(0)
    for _ in range(1000):
        cuts = sorted(rng.choices(range(40), k=2 * rng.randrange(6)))
        extents = [(a, b - a) for a, b in zip(cuts[::2], cuts[1::2], strict=True)]
        offset, length, flags = rng.randrange(30), rng.randint(1, 30), rng.choice([0, 8])
        reply = status_reply(nbd.Request(flags, wire.STATUS, 0, offset, length), extents)
        runs = nbd.Status.decode(reply[20:]).runs
        told = [state for count, state in runs for _ in range(count)]
        data = {at for start, count in extents for at in range(start, start + count)}
        truth = [0 if at in data else 3 for at in range(offset, offset + length)]
        assert (len(runs), told) == (1, truth[: len(told)]) if flags else told == truth


@pytest.mark.parametrize("sessions", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_damaged_sessions_harm_no_other(rig, sockets, monkeypatch, sessions):
    monkeypatch.setattr("blockhaul.export.listening._WARNINGS_A_MINUTE", sessions * 10)
    kept, scratch = MemoryDisk(SIZE, {0: noise(SIZE)}, read_only=True), MemoryDisk(SIZE)
    rig.serve({"disk": scratch, "kept": kept}, next(sockets))
    bystander = rig.connect("kept")
    for seed in range(sessions):
        rng = random.Random(seed)
        scratch.instant = kept.instant = seed % 2 == 0
        options = [*rng.sample(OPTIONS[:-1], 3), rng.choice([OPTIONS[-1], (1, b"kept")])]
        if seed % 3:
            options[:0] = OPTIONS[3], OPTIONS[5]
        parts = [
            b"\0\0\0\3" + b"".join(option(*each) for each in options),
            b"".join(some_request(rng) for _ in range(6)) + request(wire.DISCONNECT),
        ]
        which = rng.randrange(2)
        parts[which] = damaged(rng, parts[which])
        with contextlib.closing(wire.Client(rig.server.address)) as client:
            client.send(b"".join(parts))
            client.socket.shutdown(socket.SHUT_WR)
            assert client.rest().startswith(b"NBDMAGIC")
    assert bystander.read(0, SIZE) == noise(SIZE)
    assert {kind for kind, *_ in kept.calls} == {"read"}
    assert {kind for kind, *_ in scratch.calls} == {"read", "write", "zero", "flush", "extents"}
    causes = {warning.split(": ")[1].split()[0] for warning in rig.warnings}
    assert {"sent"} <= causes <= {"sent", "asked", "does"}  # how ProtocolErrors begin
