"""The checks that every volume passes, on exports of real servers and on image files."""

import pytest

from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.locator import backend_of
from blockhaul.volumes.nbd.volume import connect
from tests.sources.image.images import qemu
from tests.volumes.test_contract import (  # noqa: F401
    CONTENT,
    captured,
    noise,
    read,
    sparse,
    stack,
    test_any_range_reads_right_from_many_threads_into_any_buffer,
    test_extents_are_in_order_lie_in_the_range_and_leave_out_only_zeros,
    test_the_size_is_exact_and_the_estimate_of_data_lies_within_it,
    test_writes_and_zeros_change_their_range_alone_and_show_in_the_extents,
)

pytestmark = pytest.mark.slow

STRICT = ["blocksize-minimum=4096", "blocksize-maximum=64K", "blocksize-error-policy=error"]
NBDKIT = {
    "nbdkit": ([], []),
    "simple replies": (["--no-sr"], []),
    "unfixed newstyle": (["--mask-handshake=0"], []),
    "strict block sizes": (["--filter=blocksize-policy"], [*STRICT, "blocksize-preferred=4096"]),
    "no zeroing": (["--filter=nozero"], []),
    "no extents": (["--filter=noextents"], []),
}
WRITABLE = [*NBDKIT, "qemu-nbd", "qcow2 target", "vmdk target"]


@pytest.fixture
def opened(request, servers, tmp_path):
    exits, write = request.getfixturevalue("stack"), request.getfixturevalue("sparse")

    def open_as(kind, content):
        raw = write(content)
        if kind in NBDKIT:
            options, parameters = NBDKIT[kind]
            path = servers.nbdkit(*options, "file", raw, *parameters)
        elif kind == "qemu-nbd":
            path = servers.qemu_nbd("-f", "raw", "--discard=unmap", raw)
        else:
            name, _, is_target = kind.partition(" ")
            qemu("img", "convert", "-f", "raw", "-O", name, raw, tmp_path / "image")
            locator = f"{name}:{tmp_path}/image"
            if not is_target:
                return captured(exits, locator)
            target = backend_of(locator).target(locator, len(content), TargetRules(True), Job())
            return exits.enter_context(target).volume
        return exits.enter_context(connect(path, label=kind))

    return open_as


@pytest.fixture(params=[*WRITABLE, "qcow2", "vmdk", "vhdx"])
def volume(request, opened):
    return opened(request.param, CONTENT)


@pytest.fixture(params=WRITABLE)
def writable(request, opened):
    return opened(request.param, CONTENT)


@pytest.mark.parametrize(
    ("kind", "size"),
    [("nbdkit", size) for size in (0, 1, 511, 4097, 1_572_864)]
    + [("qcow2", size) for size in (0, 512, 4608, 1_572_864)],
)
def test_an_export_of_an_awkward_size_reads_whole(opened, kind, size):
    volume = opened(kind, noise(size))
    assert read(volume, 0, volume.size) == noise(size)
    assert sum(extent.length for extent in volume.extents(0, size)) == size
