"""Changes from Ceph itself, between snapshots that are laid out as ceph-csi does."""

import pytest

from blockhaul import Request, UntrackedError, Volume
from blockhaul.kubernetes.mover.marks import Marks
from blockhaul.kubernetes.mover.rbd import RbdTracker
from tests.kubernetes.mover.rig import KIB, MIB, noise
from tests.support.kube.storage import RbdStorage, differences

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

OBJECT = 64 * KIB
SIZE = 16 * OBJECT
LAYERING, STRIPING, WITH_FAST_DIFF = 1, 2, 61


@pytest.fixture
def storage(cluster, mounts, tmp_path):
    storage = RbdStorage(cluster.storage.ceph, tmp_path)
    for name, value in zip(["monitors", "userID", "userKey"], storage.credentials(), strict=True):
        (mounts / "ceph" / name).write_text(f"{value}\r\n")
    return storage


def new_volume(storage, **layout):
    """Its first half holds data."""
    handle = storage.hollow(SIZE)
    storage.images[handle] = f"rbd/csi-vol-{handle[-36:]}"
    storage.ceph.call("rbd/", "create", storage.images[handle][4:], SIZE, order=16, **layout)
    storage.write(handle, noise(SIZE // 2))
    return handle


class Device(Volume):
    def __init__(self, content):
        self.content, self.size = content, len(content)

    def read_into(self, buffer, offset):
        buffer[:] = self.content[offset : offset + len(buffer)]


def asked(storage, target, base=None, device=None):
    """The numbers of the objects that are said to have changed, or with no base to hold data."""
    new = device or storage.read(target)
    marks = Marks(len(new), OBJECT)
    tracker = RbdTracker(target, Device(new), Request(None, pytest.fail))
    tracker.mark_changes(base, marks) if base else tracker.mark_allocated(marks)
    named = objects((each.offset, each.end) for each in marks.marked(0, marks.size))
    old = storage.read(base) if base else b""
    assert named >= objects(differences(old[: len(new)], new, OBJECT))
    return named


def objects(spans):
    return {number for start, end in spans for number in range(start // OBJECT, end // OBJECT)}


@pytest.mark.parametrize("features", [LAYERING, WITH_FAST_DIFF])
def test_exactly_the_objects_that_were_written_or_discarded_have_changed(storage, features):
    volume = new_volume(storage, features=features)
    base = storage.snapshot(volume)
    storage.write(volume, b"new", 1 * OBJECT + 5)
    storage.discard(volume, 3 * OBJECT, OBJECT)
    storage.discard(volume, 5 * OBJECT, OBJECT)
    between = storage.snapshot(volume)
    storage.write(volume, b"made anew", 5 * OBJECT)
    storage.write(volume, b"new", 12 * OBJECT)
    target = storage.snapshot(volume)
    storage.write(volume, b"too late", 7 * OBJECT)
    storage.delete(between)
    assert asked(storage, target, base) == {1, 3, 5, 12}
    assert asked(storage, target) == {0, 1, 2, 4, 5, 6, 7, 12}


def test_a_disk_cloned_from_a_template_has_its_data_until_it_is_cut_off(storage):
    volume = storage.create(SIZE, storage.snapshot(new_volume(storage)))
    base = storage.snapshot(volume)
    storage.write(volume, b"copied up", 2 * OBJECT)
    storage.discard(volume, 4 * OBJECT, OBJECT)
    second = storage.snapshot(volume)
    assert asked(storage, second, base) == {2, 4}
    assert asked(storage, second) == set(range(8))
    storage.resize(volume, 6 * OBJECT)
    storage.resize(volume, 2 * SIZE)
    assert {6, 7} <= asked(storage, storage.snapshot(volume), second) <= set(range(6, 16))


def test_what_was_written_where_a_volume_has_grown_has_changed(storage):
    """The base's device may have been as large already, and then the engine sees no growth."""
    base = storage.snapshot(volume := new_volume(storage))
    storage.resize(volume, 2 * SIZE)
    storage.write(volume, b"new", 20 * OBJECT)
    assert asked(storage, storage.snapshot(volume), base) == {20}


def test_stripes_a_data_pool_a_rollback_and_another_prefix_are_followed(storage):
    storage.ceph.call("", "create_pool", "csi-data")
    storage.snapshot_prefix = "other-"
    layout = {"stripe_unit": 16 * KIB, "stripe_count": 2, "data_pool": "csi-data"}
    volume = new_volume(storage, features=WITH_FAST_DIFF | STRIPING, **layout)
    storage.ceph.call(storage.images[volume], "create_snap", "early")
    storage.write(volume, b"rolled back", 3 * OBJECT)
    base = storage.snapshot(volume)
    storage.ceph.call(storage.images[volume], "rollback_to_snap", "early")
    assert {2, 3} <= asked(storage, storage.snapshot(volume), base) <= set(range(8))


def test_in_any_doubt_there_is_no_answer(storage, mounts):
    volume = new_volume(storage)
    gone, flattened, target = (storage.snapshot(volume) for _ in range(3))
    storage.delete(gone)
    storage.ceph.call(storage.images[flattened], "flatten")
    for base, cause in [
        (gone, "is not there"),
        (flattened, "was flattened"),
        (storage.snapshot(new_volume(storage)), "not of one image"),
        (target.replace("test-cluster", "else-cluster"), "in another pool"),
        ("snap-0123", "not a handle of ceph-csi"),
    ]:
        with pytest.raises(UntrackedError, match=cause):
            asked(storage, target, base)
    assert asked(storage, flattened) == set(range(8))
    with pytest.raises(UntrackedError, match=f"said to have {MIB} bytes"):
        asked(storage, target, device=storage.read(target)[:-OBJECT])
    behind_a_header = storage.read(target)[OBJECT:] + bytes(OBJECT)
    for base in (None, storage.snapshot(volume)):
        with pytest.raises(UntrackedError, match="does not begin as its RBD image"):
            asked(storage, target, base, behind_a_header)
    (mounts / "ceph/userID").write_text("nobody")
    with pytest.raises(UntrackedError, match="cannot connect to Ceph as"):
        asked(storage, target)
    (mounts / "ceph/monitors").write_text("127.0.0.1\nlog_file = elsewhere")
    with pytest.raises(UntrackedError, match="needs valid `monitors`"):
        asked(storage, target)
