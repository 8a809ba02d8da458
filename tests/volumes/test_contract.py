"""What every Volume does. A back end joins with a fixture, named in READABLE or WRITABLE.

The fixture returns a function from content to a volume that holds it.
"""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from blockhaul import KeyFile, Repository, Request, open_source
from blockhaul.runtime.buffers import KIB, MIB, allocate
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import ResizedVolume
from blockhaul.volumes.target import open_target
from tests.support.devices import loop_device

READABLE = ["file", "device", "device_4k", "grown", "cut", "snapshot"]
WRITABLE = ["file_target", "device_target", "target_without_discard"]
SECTOR_SIZES = {"device": 512, "device_4k": 4096}


def noise(size):
    return random.Random(size).randbytes(size)


CONTENT = bytes(256 * KIB) + noise(300_000) + bytes(MIB) + noise(224_288) + bytes(256 * KIB)
SIZE = len(CONTENT)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def sparse(tmp_path):
    def write(content):
        with open(tmp_path / "disk", "wb") as file:
            file.truncate(len(content))
            for offset in range(0, len(content), 4096):
                if any(page := content[offset : offset + 4096]):
                    file.seek(offset)
                    file.write(page)
        return tmp_path / "disk"

    return write


def captured(stack, locator):
    return (
        stack.enter_context(open_source(locator).capture(Request(None, pytest.fail)))
        .volumes[0]
        .volume
    )


@pytest.fixture
def file(stack, sparse):
    return lambda content: captured(stack, sparse(content))


@pytest.fixture
def device(stack, sparse):
    return lambda content, *options: captured(
        stack, stack.enter_context(loop_device(sparse(content), *options))
    )


@pytest.fixture
def device_4k(device):
    return lambda content: device(content, "--sector-size", "4096")


@pytest.fixture
def grown(file):
    return lambda content: ResizedVolume(file(content.rstrip(b"\0")), len(content))


@pytest.fixture
def cut(file):
    return lambda content: ResizedVolume(file(content + b"\xff" * 5000), len(content))


@pytest.fixture
def snapshot(stack, sparse, tmp_path):
    key = KeyFile.generate(tmp_path / "key")
    repository = stack.enter_context(Repository.create(tmp_path / "repo", key, block_size=64 * KIB))
    return lambda content: repository.volume(repository.backup(sparse(content)).snapshot)


def reopened(stack, path, size):
    return stack.enter_context(open_target(Path(path), size, TargetRules(overwrite=True))).volume


@pytest.fixture
def file_target(stack, sparse):
    return lambda content: reopened(stack, sparse(content), len(content))


@pytest.fixture
def device_target(stack, sparse):
    return lambda content: reopened(
        stack, stack.enter_context(loop_device(sparse(content))), len(content)
    )


@pytest.fixture
def target_without_discard(file_target, monkeypatch):
    monkeypatch.setattr("blockhaul.runtime.diskio.DiskFile.punch", lambda *_: False)
    return file_target


@pytest.fixture(params=READABLE + WRITABLE)
def volume(request):
    return request.getfixturevalue(request.param)(CONTENT)


@pytest.fixture(params=WRITABLE)
def writable(request):
    return request.getfixturevalue(request.param)(CONTENT)


def read(volume, offset, length, misalignment=0):
    buffer = allocate(length + misalignment + 1)[misalignment:][:length]
    buffer[:] = b"\xa5" * length
    volume.read_into(buffer, offset)
    return bytes(buffer)


def ranges(count):
    rng = random.Random(1)
    yield from [(0, SIZE), (0, 0), (SIZE, 0), (SIZE - 1, 1), (0, 1), (4096, 128 * KIB + 1)]
    for _ in range(count):
        offset = rng.randrange(SIZE) & rng.choice([~0, ~511, ~4095])
        yield offset, min(SIZE - offset, rng.randrange(rng.choice([600, 9000, MIB])))


def test_any_range_reads_right_from_many_threads_into_any_buffer(volume):
    def is_right(case):
        offset, length = case
        return read(volume, offset, length, offset % 2) == CONTENT[offset : offset + length]

    cases = list(ranges(60))
    with ThreadPoolExecutor(4) as threads:
        assert dict(zip(cases, threads.map(is_right, cases), strict=True)) == dict.fromkeys(
            cases, True
        )


def test_extents_are_in_order_lie_in_the_range_and_leave_out_only_zeros(volume):
    for offset, length in ranges(40):
        extents = list(volume.extents(offset, length))
        edges = [offset, *(edge for e in extents for edge in (e.offset, e.end)), offset + length]
        assert edges == sorted(edges)
        assert all(extent.length > 0 for extent in extents)
        for start, end in list(pairwise(edges))[::2]:
            assert CONTENT[start:end] == bytes(end - start)


def test_the_size_is_exact_and_the_estimate_of_data_lies_within_it(volume):
    assert volume.size == SIZE
    assert 500_000 <= volume.data_size() <= SIZE


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (kind, size)
        for kind in READABLE
        for size in (0, 1, 511, 512, 4097, 1_572_864)
        if kind not in SECTOR_SIZES or (size and size % SECTOR_SIZES[kind] == 0)
    ],
)
def test_a_volume_of_an_awkward_size_reads_whole(request, kind, size):
    volume = request.getfixturevalue(kind)(noise(size))
    assert read(volume, 0, volume.size) == noise(size)
    assert sum(extent.length for extent in volume.extents(0, size)) == size


def test_writes_and_zeros_change_their_range_alone_and_show_in_the_extents(writable):
    model = bytearray(CONTENT)
    for step, (offset, length) in enumerate(ranges(40)):
        data = allocate(length + 1)[:length]
        if step % 3 == 1:
            writable.zero(offset, length)
        else:
            data[:] = noise(length)
            writable.write(data, offset)
        model[offset : offset + length] = data
        seen = bytearray(SIZE)
        for extent in writable.extents(0, SIZE):
            seen[extent.offset : extent.end] = read(writable, *extent)
        assert seen == model
    writable.flush()
    assert read(writable, 0, SIZE) == model
