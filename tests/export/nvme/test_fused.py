"""Fused Compare and Write, which is how VMFS takes its locks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul.export.file_disk import file_disk
from blockhaul.runtime.errors import AtomicLimitError, VolumeError
from tests.support import nvme
from tests.support.nvme import COMPARE, FUA, WRITE, blocks

OLD, NEW, OTHER = bytes(512), b"n" * 512, b"o" * 512
MISMATCH, PARTNER_FAILED, PARTNER_MISSING = 0x285, 0x009, 0x00A


def statuses(queue, *calls):
    return [queue.wait(call).status for call in calls]


@pytest.mark.parametrize("times", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_eight_connections_that_count_by_fused_commands_lose_no_step(
    serve, connect, stack, tmp_path, times
):
    path = tmp_path / "disk"
    path.write_bytes(bytes(4096))
    address = serve(stack.enter_context(file_disk(path, writable=True)))
    queues = [connect(address, name=f"{nvme.HOST_NQN}{n}").io_queue() for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        misses = sum(pool.map(lambda queue: nvme.count_up(queue, 0, times), queues))
    assert int.from_bytes(path.read_bytes(), "little") == 8 * times
    assert misses or times < 200, "the connections never met"


@pytest.mark.parametrize("in_capsule", [0, 16384])
@pytest.mark.parametrize("count", [1, 32])
def test_a_match_writes_and_a_mismatch_does_not(queue, disk, in_capsule, count):
    queue.in_capsule = in_capsule
    assert queue.compare_and_write(2, OLD * count, NEW * count) == (0, 0)
    assert queue.compare_and_write(2, OLD * count, OTHER * count) == (MISMATCH, PARTNER_FAILED)
    assert disk.calls == ["compare_and_write"] * 2
    assert queue.read(1, count + 2) == OLD + NEW * count + OLD


def test_a_pair_is_made_as_capsules_arrive_whatever_order_their_data_takes(queue, disk):
    calls = [
        queue.start_write(9, OTHER, withhold=True),
        queue.start_compare(0, OLD, fuse=1, withhold=True),
        queue.start_write(0, NEW, fuse=2, withhold=True),
        queue.start_compare(1, OTHER, fuse=1, withhold=True),
        queue.start_write(1, NEW, fuse=2, withhold=True),
    ]
    for position in (2, 3, 0, 4, 1):
        queue.send_data(calls[position])
    assert statuses(queue, *calls) == [0, 0, 0, MISMATCH, PARTNER_FAILED]
    assert queue.read(0, 2) == NEW + OLD


def test_the_first_half_may_get_its_data_before_the_second_is_sent(queue):
    queue.send_data(first := queue.start_compare(0, OLD, fuse=1, withhold=True))
    assert statuses(queue, first, queue.start_write(0, NEW, fuse=2)) == [0, 0]


def test_a_lone_half_is_aborted_and_what_follows_it_runs(queue, disk):
    assert statuses(queue, queue.start_write(0, NEW, fuse=2)) == [PARTNER_MISSING]
    calls = [
        queue.start_compare(0, OLD, fuse=1),
        queue.start_write(1, OTHER),
        queue.start_write(0, NEW, fuse=2),
        queue.start_compare(2, OLD, fuse=1),
        queue.start_compare(2, OLD, fuse=1),
        queue.start_write(2, NEW, fuse=2),
    ]
    assert statuses(queue, *calls) == [PARTNER_MISSING, 0, PARTNER_MISSING, PARTNER_MISSING, 0, 0]
    assert queue.read(0, 3) == OLD + OTHER + NEW


def test_a_first_half_that_nothing_follows_is_aborted(queue, clock):
    with clock.running():
        assert statuses(queue, queue.start_compare(0, OLD, fuse=1)) == [PARTNER_MISSING]
    assert statuses(queue, queue.start_write(0, NEW, fuse=2)) == [PARTNER_MISSING]


def test_an_aborted_half_is_answered_only_after_the_data_that_was_asked_for(queue):
    first = queue.start_compare(0, OLD, fuse=1, withhold=True)
    queue.flush()
    assert first.status is None
    queue.send_data(first)
    assert statuses(queue, first) == [PARTNER_MISSING]


def test_halves_on_different_queues_are_no_pair(host, queue, disk):
    first, other = queue.start_compare(0, OLD, fuse=1), host.io_queue()
    assert statuses(other, other.start_write(0, NEW, fuse=2)) == [PARTNER_MISSING]
    queue.flush()
    assert (statuses(queue, first), disk.calls) == ([PARTNER_MISSING], ["flush"])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((WRITE, 2, 0, 1), (COMPARE, 1, 0, 1), [PARTNER_MISSING, PARTNER_MISSING]),
        ((WRITE, 1, 0, 1), (COMPARE, 2, 0, 1), [0x01, PARTNER_MISSING]),
        ((COMPARE, 1, 0, 1), (COMPARE, 2, 0, 1), [PARTNER_MISSING, 0x01]),
        ((COMPARE, 1, 0, 1), (WRITE, 3, 0, 1), [PARTNER_MISSING, 0x02]),
        ((COMPARE, 1, 0, 1), (WRITE, 2, 1, 1), [0x02, PARTNER_FAILED]),
        ((COMPARE, 1, 0, 1), (WRITE, 2, 0, 2), [0x02, PARTNER_FAILED]),
        ((COMPARE, 1, 8192, 1), (WRITE, 2, 8192, 1), [0x80, PARTNER_FAILED]),
        ((COMPARE, 1, 0, 33), (WRITE, 2, 0, 33), [0x14, PARTNER_FAILED]),
    ],
)
def test_a_wrong_order_or_range_gets_its_statuses(queue, disk, first, second, expected):
    calls = [
        queue.start(opcode, blocks(block, count), out=OLD * count, fuse=fuse)
        for opcode, fuse, block, count in (first, second)
    ]
    queue.flush()
    assert (statuses(queue, *calls), disk.calls) == (expected, ["flush"])


@pytest.mark.parametrize(("damaged", "expected"), [(0, [0x22, PARTNER_FAILED]), (1, [0, 0x22])])
def test_a_pair_with_a_wrong_digest_writes_nothing(connect, address, damaged, expected):
    queue = connect(address, digests=2).io_queue()
    pair = [
        queue.prepare(COMPARE, blocks(0, 1), out=OLD, fuse=1),
        queue.prepare(WRITE, blocks(0, 1), out=NEW, fuse=2),
    ]
    for position, (_, capsule) in enumerate(pair):
        queue.socket.sendall(capsule[:-4] + b"oops" if position == damaged else capsule)
    assert statuses(queue, *(call for call, _ in pair)) == expected
    assert queue.read(0) == OLD


def test_a_pair_can_be_durable_and_its_failure_is_no_mismatch(queue, disk):
    assert queue.compare_and_write(0, OLD, NEW, FUA) == (0, 0)
    assert disk.calls == ["compare_and_write", "flush"]
    disk.failures["compare_and_write"] = VolumeError("the cluster is away")
    assert queue.compare_and_write(0, NEW, OLD) == (PARTNER_FAILED, 0x280)


def test_a_pair_that_is_too_long_for_the_disk_is_not_worth_repeating(queue, disk, warnings):
    disk.failures["compare_and_write"] = AtomicLimitError("stay within 512 bytes")
    assert queue.compare_and_write(0, OLD * 2, NEW * 2) == (0x14, PARTNER_FAILED)
    assert warnings[0].endswith("stay within 512 bytes")
