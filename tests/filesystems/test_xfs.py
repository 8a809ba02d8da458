import re
import stat
from pathlib import Path

import pytest

from blockhaul import VolumeError
from tests.files.trees import MIB, noise
from tests.filesystems.images import (
    contents,
    extract,
    flip,
    names,
    refusals,
    save,
    tool,
    xfs_db,
    xfs_of,
)

SLOW = pytest.mark.slow
# Each directory goes to another allocation group.
FILES = {"a/large": noise(MIB + 1), "b/\udce9": b"latin", "c/\ufeffmarked": b"BOM", "d/empty": b""}
FILES |= {f"block/{number:020}": b"" for number in range(30)}
FILES |= {f"leaf/{number:0100}": b"" for number in range(200)}


@pytest.mark.parametrize(
    "options",
    [
        "",
        pytest.param("-i nrext64=1 -n size=16384 -s size=4096 -l su=32768", marks=SLOW),
        pytest.param("-b size=1024 -m bigtime=0", marks=SLOW),
        pytest.param("-m crc=0", marks=SLOW),
    ],
)
def test_what_mkfs_put_in_comes_back(rig, tmp_path, options):
    save(rig, xfs_of(tmp_path, FILES, *options.split()))
    extract(rig, tmp_path / "out")
    assert contents(tmp_path / "out") == FILES
    (file,) = rig.repo.files("vm", "a")
    assert (file.mode, file.uid, file.gid) == (stat.S_IFREG | 0o4641, 3, 70000)


@SLOW
def test_the_newest_features_are_read(rig, tmp_path):
    """The sample is `xfs_of(FILES)` without `a/large`, by mkfs.xfs 6.13 with the options
    `-n parent=1 -i exchange=1,nrext64=1 -m metadir=1`.
    """
    tool("tar", "-xf", Path(__file__).with_name("xfs-6.13.tar.xz"), "-C", tmp_path)
    save(rig, tmp_path / "xfs.img")
    extract(rig, tmp_path / "out")
    assert contents(tmp_path / "out") | {"a/large": FILES["a/large"]} == FILES
    assert not any(file.xattrs for file in rig.repo.files("vm", recursive=True))


@SLOW
def test_a_file_past_two_tebibytes_comes_back(rig, tmp_path):
    files = {f"{number}/file": noise(5000, number) for number in range(8)}
    image = xfs_of(tmp_path, files, "-d", "file,size=6t", "-l", "size=64m")
    assert max(int(xfs_db(image, f"path /{name}", "inode").split()[-1]) for name in files) > 2**32
    save(rig, image)
    extract(rig, tmp_path / "out")
    assert contents(tmp_path / "out") == files


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return xfs_of(tmp_path_factory.mktemp("xfs"), FILES)


@pytest.fixture
def image(sample, tmp_path):
    tool("cp", "--sparse=always", sample, tmp_path / "disk")
    return tmp_path / "disk"


@SLOW
def test_a_clone_with_a_new_uuid_and_a_log_that_has_wrapped_is_read(rig, image):
    xfs_db(image, "uuid generate")
    xfs_db(image, "logformat -c 5")
    save(rig, image)
    assert names(rig, "a") == ["a/large"]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("features_incompat 0x4001", "features 0x4000"),
        ("inprogress 1", "unfinished"),
        ("logstart 0", "journal is on another device"),
    ],
)
def test_a_filesystem_that_cannot_be_trusted_is_refused(rig, image, field, message):
    xfs_db(image, "sb 0", f"write -d {field}")
    save(rig, image)
    with pytest.raises(VolumeError, match=message):
        names(rig)


def test_damage_and_data_on_another_device_cost_only_their_paths(rig, image, tmp_path):
    xfs_db(image, "path /a/large", "write -d core.realtime 1")
    for commands in ["path /d/empty"], ["path /block", "dblock 0"]:
        offsets = re.findall(r"byte offset (\d+)", xfs_db(image, *commands, "stack"))
        flip(image, int(offsets[-1]) + 90)
    save(rig, image)
    heard = refusals(rig, tmp_path / "out")
    assert "/a/large: its data is on a real-time device" in heard
    assert re.findall("read (.*): the filesystem is damaged.*checksum", heard) == [
        "/block",
        "/d/empty",
    ]
    assert contents(tmp_path / "out") == {
        path: data for path, data in FILES.items() if path.startswith(("b/", "c/", "leaf/"))
    }
