import os
import socket
import stat
import threading
from pathlib import Path

import pytest

from blockhaul import BlockhaulError, UsageError
from blockhaul.export.listening import Listener, Listening, checked_address
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.addresses import check_free, parse_address
from blockhaul.runtime.buffers import KIB, address_of
from tests.export.nbd.rig import FLUSH, READ, Gate, MemoryDisk, until

ELSEWHERE = ["0.0.0.0:10809", "0:10809", "[::]:10809", "192.0.2.1:10809", "[2001:db8::1]:10809"]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("127.0.0.2:4420", ("127.0.0.2", 4420)),
        ("localhost:0", ("127.0.0.1", 0)),
        (":10809", ("127.0.0.1", 10809)),
        ("10809", ("127.0.0.1", 10809)),
        ("[::1]:65535", ("::1", 65535)),
        ("disk.sock", "disk.sock"),
        ("./10809", "./10809"),
        ("/run/a:1", "/run/a:1"),
    ],
)
def test_an_address_is_on_loopback_unless_it_names_a_host(text, address):
    assert checked_address(Listening(text), has_guard=False, guard="") == address


@pytest.mark.parametrize(
    "text",
    ["", "a\0", "127.0.0.1", "localhost", "::1:80", ":65536", ":", ":-1", "nbd://x", "/" * 108],
)
def test_a_wrong_address_is_explained(text):
    with pytest.raises(UsageError, match=r"HOST:PORT|107 bytes"):
        parse_address(text)


@pytest.mark.parametrize("address", ELSEWHERE)
def test_another_address_is_refused_before_it_is_bound(rig, withheld, address):
    with pytest.raises(UsageError, match=r"not loopback.*--allow.*--tls-certificates.*--insecure"):
        rig.serve(MemoryDisk(KIB), address)
    assert not withheld


@pytest.mark.parametrize("address", ELSEWHERE)
def test_an_allow_list_a_guard_or_the_flag_each_permit_another_address(address):
    for listening, has_guard in [
        (Listening(address, allow=["192.0.2.0/24"]), False),
        (Listening(address, insecure=True), False),
        (Listening(address), True),
    ]:
        assert checked_address(listening, has_guard=has_guard, guard="") == parse_address(address)


def test_a_name_is_judged_by_its_address(monkeypatch):
    def look_up(host, *_, **__):
        if host not in (known := {"near": "127.0.1.1", "localhost.example": "192.0.2.1"}):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (known[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert checked_address(Listening("near:1"), has_guard=False, guard="") == ("127.0.1.1", 1)
    for host, words in [("localhost.example", "not loopback"), ("gone", "has no address")]:
        with pytest.raises(UsageError, match=words):
            checked_address(Listening(f"{host}:1"), has_guard=False, guard="")


@pytest.mark.parametrize("entry", ["", "all", "192.0.2.7/24", "192.0.2.0/33"])
def test_a_wrong_allow_list_permits_nothing(rig, withheld, entry):
    with pytest.raises(UsageError, match="cannot allow"):
        rig.serve(MemoryDisk(KIB), "0.0.0.0:0", allow=[entry], insecure=True)
    assert not withheld


def test_a_client_that_is_not_allowed_is_told_nothing(rig):
    rig.serve(MemoryDisk(KIB), allow=["127.0.0.2", "127.0.1.0/24", "::1"])
    assert rig.dial("127.0.0.1").rest() == rig.dial("127.0.0.3").rest() == b""
    rig.warned("not among the allowed")
    for source in ("127.0.0.2", "127.0.1.9"):
        assert rig.dial(source).greet().go().read(0, 1) == b"\0"


def test_connections_are_limited_and_a_place_is_freed(rig):
    rig.serve(MemoryDisk(KIB), max_connections=2)
    first, second = rig.connect(), rig.connect()
    assert rig.dial().rest() == b""
    rig.warned("limit of 2 connections")
    first.close()
    until(lambda: rig.dial().socket.recv(1))
    assert second.read(0, 1) == b"\0"


def test_a_flood_of_refusals_is_not_a_flood_of_messages(rig):
    rig.serve(disk := MemoryDisk(KIB), allow=["127.0.0.2"])
    for _ in range(40):
        rig.dial().rest()
    assert len(rig.warnings) == 30
    disk.before = lambda *call: 1 // 0
    assert rig.dial("127.0.0.2").greet().go().call(FLUSH).error
    assert rig.warnings[30].startswith("a flush failed"), "the flood hid a failing disk"


def test_a_socket_is_private_and_goes_with_its_server(rig, sockets):
    server = rig.serve(MemoryDisk(KIB), path := next(sockets))
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    assert rig.connect().read(0, 1) == b"\0"
    server.close()
    assert not os.path.lexists(path)
    with pytest.raises(UsageError, match="permissions"):
        rig.serve(MemoryDisk(KIB), path, allow=["127.0.0.1"])


def test_only_the_socket_of_a_dead_server_is_replaced(rig, sockets):
    with socket.create_server(path := next(sockets), family=socket.AF_UNIX):
        pass
    rig.serve(MemoryDisk(KIB), path)
    Path(file := next(sockets)).write_text("kept")
    for taken in (path, file):
        with pytest.raises(BlockhaulError, match=r"already in use; choose another"):
            rig.serve(MemoryDisk(KIB), taken)
    assert Path(file).read_text() == "kept"
    assert rig.connect().read(0, 1) == b"\0"


def test_a_port_is_taken_until_its_server_closes(rig):
    server = rig.serve(MemoryDisk(KIB))
    client = rig.connect()
    with pytest.raises(BlockhaulError, match="already in use"):
        rig.serve(MemoryDisk(KIB), server.address)
    server.close()
    assert client.rest() == b""
    rig.serve(MemoryDisk(KIB, {0: b"new"}), server.address)
    assert rig.connect().read(0, 3) == b"new"


def test_closing_waits_for_the_disk_and_leaves_no_thread(rig):
    threads = set(threading.enumerate())
    server = rig.serve(disk := MemoryDisk(KIB))
    disk.before = gate = Gate()
    client, _ = rig.connect(), rig.dial()
    client.ask(FLUSH)
    until(lambda: gate.held)
    (closer := threading.Thread(target=server.close)).start()
    assert client.rest() == b""
    assert closer.is_alive()
    gate.open()
    closer.join()
    assert disk.calls == [("flush", 0, 0)]
    until(lambda: set(threading.enumerate()) <= threads)
    assert not rig.warnings


def test_a_fault_in_serving_ends_one_connection(rig):
    def serve(client, name):
        client.sendall(b"%d" % (1 // int(client.recv(1))))

    listening = Listening(":0", warn=rig.warnings.append)
    rig.server = Listener(listening, serve, has_guard=False, guard="")
    rig.stack.callback(rig.server.close)
    rig.server.start()
    for question, answer in [(b"0", b""), (b"1", b"1")]:
        (client := rig.dial()).send(question)
        assert client.rest() == answer
    rig.warned("ZeroDivisionError")


def test_workers_are_pinned_and_their_caller_is_not(rig):
    cores, seen = os.sched_getaffinity(0), []
    rig.serve(disk := MemoryDisk(KIB), cores=[max(cores)])
    disk.before = lambda *call: seen.append(os.sched_getaffinity(0))
    rig.connect().call(READ, 0, 1)
    assert (seen, os.sched_getaffinity(0)) == ([{max(cores)}], cores)


def test_a_core_that_the_process_lacks_is_refused(rig):
    with pytest.raises(UsageError, match="core 99999; choose from"):
        rig.serve(MemoryDisk(KIB), cores=[99999])


def test_an_address_that_cannot_be_bound_is_known_beforehand(rig, sockets):
    for free in (("127.0.0.1", 0), path := next(sockets)):
        check_free(free)
    assert not os.path.lexists(path)
    for address in ("127.0.0.1:0", path):
        with pytest.raises(BlockhaulError, match="already in use"):
            check_free(parse_address(rig.serve(MemoryDisk(KIB), address).address))
    with pytest.raises(BlockhaulError, match="No such file"):
        check_free(next(sockets) + "/socket")
    assert rig.connect().read(0, 1) == b"\0"


def test_buffers_are_reused_up_to_a_limit():
    buffers = Buffers(keep=16 * KIB)
    taken = [buffers.take(size) for size in (5000, 8192, 6000)]
    assert [len(buffer) for buffer in taken] == [5000, 8192, 6000]
    for buffer in taken:
        buffers.give(buffer)
    again = [buffers.take(7000) for _ in taken]
    assert set(map(address_of, again)) & set(map(address_of, taken)) == {
        *map(address_of, taken[:2])
    }
