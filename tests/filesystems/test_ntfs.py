import os
import struct

import pytest

from blockhaul import UsageError, VolumeError
from tests.files.trees import KIB, MIB, noise
from tests.filesystems.images import (
    contents,
    extract,
    flip,
    names,
    ntfs_of,
    patch,
    refusals,
    save,
    tool,
)

FILES = {
    "resident": b"tiny",
    "large": noise(MIB + 1),
    "empty": b"",
    "\U0001f600 \u00e9": b"wide",
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return ntfs_of(
        tmp_path_factory.mktemp("ntfs"), FILES | {"resident:Zone.Identifier": noise(2000)}
    )


@pytest.fixture
def image(sample, tmp_path):
    tool("cp", "--sparse=always", sample, tmp_path / "disk")
    return tmp_path / "disk"


def record_of(image, name):
    """The offset of a file's record, which is the last that names it."""
    data = image.read_bytes()[: 128 * KIB]
    return data.rindex(name.encode("utf-16-le")) // KIB * KIB


def test_files_and_their_streams_come_back_without_the_volumes_own(rig, image, tmp_path):
    save(rig, image)
    extract(rig, out := tmp_path / "out")
    assert contents(out) == FILES
    assert os.getxattr(out / "resident", "user.Zone.Identifier") == noise(2000)
    assert (out / "large").stat().st_mode & 0o777 == 0o600
    for name in FILES:
        assert names(rig, name) == [name]
    for name in "LARGE", "$MFT":
        with pytest.raises(UsageError, match="has no"):
            names(rig, name)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["-s 4096", "-c 65536", "-c 512"])
def test_other_sizes_of_sector_and_cluster_are_read(rig, tmp_path, options):
    save(rig, ntfs_of(tmp_path, FILES, *options.split()))
    extract(rig, tmp_path / "out")
    assert contents(tmp_path / "out") == FILES


def test_what_cannot_come_back_exactly_is_refused_by_name(rig, tmp_path):
    save(
        rig,
        ntfs_of(
            tmp_path,
            {
                "file": b"x",
                "file:huge": noise(70 * KIB),
                "\u4e00" * 100: b"y",
                "\ufeffmarked": b"z",
            },
        ),
    )
    heard = refusals(rig, tmp_path / "out")
    assert "/file: not all of it, since its stream huge is too long" in heard
    assert "its entry marked has a byte order mark" in heard
    assert "\u4e00: a name in it is too long" in heard
    assert contents(tmp_path / "out") == {"file": b"x"}


def test_an_encrypted_file_is_refused(rig, image, tmp_path):
    patch(image, record_of(image, "large") + 56 + 24 + 32, struct.pack("<I", 0x4000))
    save(rig, image)
    with pytest.raises(VolumeError, match="/large: it is encrypted with EFS"):
        extract(rig, tmp_path / "out", "large")


@pytest.mark.parametrize(
    "harm",
    [lambda image, at: flip(image, at + 1022), lambda image, at: patch(image, at, bytes(KIB))],
    ids=["torn", "zeroed"],
)
def test_a_damaged_record_costs_only_its_file(rig, image, tmp_path, harm):
    harm(image, record_of(image, "large"))
    save(rig, image)
    assert "the filesystem is damaged" in refusals(rig, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == FILES.keys() - {"large"}


def test_a_dirty_volume_points_to_export(rig, image):
    tool("ntfsfix", image)
    save(rig, image)
    with pytest.raises(VolumeError, match=r"marked dirty.*blockhaul export"):
        names(rig)


@pytest.mark.parametrize(
    ("version", "flags", "is_settled"), [(1, 2, True), (1, 0, False), (2, 2, False)]
)
def test_a_journal_that_windows_left_open_points_to_export(rig, image, version, flags, is_settled):
    """Only Windows writes a journal, so these restart pages are made by hand."""
    page = struct.pack(
        "<4s12xIIHhh18xQHHHH", b"RSTR", 4096, 4096, 48, 1, version, 7, 1, 0xFFFF, 0, flags
    )
    start = image.read_bytes().index(b"\xff" * 64 * KIB, MIB)
    patch(image, start, page.ljust(4096, b"\0") * 2)
    save(rig, image)
    if is_settled:
        assert "large" in names(rig)
    else:
        with pytest.raises(VolumeError, match=r"journal needs replay.*blockhaul export"):
            names(rig)
