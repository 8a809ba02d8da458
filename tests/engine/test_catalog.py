import os
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from blockhaul import NoSnapshotError, UsageError, VolumeError
from tests.support.rig import BLOCK
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise


@pytest.fixture
def backup_at(rig, monkeypatch):
    def backup(moment, **options):
        seconds = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time_ns", lambda: int(seconds) * 10**9)
        return rig.backup(SparseVolume.of(moment.encode()), **options)

    return backup


def test_a_snapshot_is_found_by_id_prefix_name_or_latest(rig):
    old, new = (rig.backup(SparseVolume(size)).snapshot for size in (1, 2))
    assert [rig.repo.find(each) for each in (old.id, old.id[:10].upper())] == [old, old]
    assert [rig.repo.find(each) for each in ("disk", "latest")] == [new, new]
    assert (new.parent, rig.repo.snapshots("disk")) == (old.id, [old, new])


@pytest.mark.parametrize("wanted", ["other", "latest", "abcdef", "other@2026-01-01", "@", "a\0b"])
def test_what_fits_no_snapshot_is_refused(rig, wanted):
    with pytest.raises(NoSnapshotError):
        rig.repo.find(wanted)


def test_latest_is_refused_among_several_names(rig):
    for name in "ab":
        rig.backup(SparseVolume(1), name)
    with pytest.raises(NoSnapshotError, match="several names"):
        rig.repo.find("latest")


def test_a_prefix_of_two_ids_is_refused(rig, monkeypatch):
    real = os.urandom
    monkeypatch.setattr(os, "urandom", lambda size: (b"\xab\xcd" + real(size))[:size])
    for name in "ab":
        rig.backup(SparseVolume(1), name)
    with pytest.raises(NoSnapshotError, match="2 snapshots start with abcd"):
        rig.repo.find("abcd")


def test_a_whole_id_is_not_shadowed_by_a_name(rig):
    original = rig.backup(SparseVolume.of(b"original")).snapshot
    rig.backup(SparseVolume.of(b"named after it"), original.id)
    rig.backup(SparseVolume.of(b"named like an id"), "0" * 32)
    assert rig.streamed(original) == b"original"
    assert rig.streamed("0" * 32) == b"named like an id"


@pytest.mark.parametrize(
    "name", ["a/b", "vm@2026-01-01", "caf\u00e9 \u65e5", "a\nb", "../x", "beef"]
)
def test_any_name_finds_its_snapshot(rig, name):
    snapshot = rig.backup(SparseVolume(1), name).snapshot
    assert rig.repo.find(name) == rig.repo.find(f"{name}@2200-01-01") == snapshot


@pytest.mark.parametrize(
    ("moment", "position"),
    [
        ("2026-03-10T12:00:00Z", 1),
        ("2026-03-10T11:59:59Z", 0),
        ("2026-03-10T13:00+01:00", 1),
        ("2026-03-15", 1),
        ("2030-01-01", 2),
    ],
)
def test_name_at_time_is_the_newest_snapshot_up_to_then(rig, backup_at, moment, position):
    made = [backup_at(f"2026-03-{day}T12:00").snapshot for day in ("01", "10", "20")]
    assert rig.repo.find(f"disk@{moment}") == made[position]


def test_a_time_that_is_too_early_or_no_time_is_refused(rig, backup_at):
    backup_at("2026-03-10T12:00")
    with pytest.raises(NoSnapshotError):
        rig.repo.find("disk@2026-03-01")
    with pytest.raises(UsageError, match="not a time"):
        rig.repo.find("disk@yesterday")


@pytest.mark.parametrize("from_the_first", [False, True])
def test_the_last_backup_is_the_newest_though_the_clock_went_back(rig, backup_at, from_the_first):
    made = [backup_at(f"{year}-01-01").snapshot for year in (2026, 2030)]
    result = backup_at("2027-01-01", parent=made[0] if from_the_first else None)
    made.append(result.snapshot)
    assert rig.repo.snapshots() == made
    assert rig.repo.find("disk") == result.snapshot
    assert made[1].time < made[2].time
    assert "clocks" in result.warnings[0]


def test_a_file_is_found_by_its_path(rig, tmp_path, monkeypatch):
    (tmp_path / "a.img").write_bytes(b"data")
    snapshot = rig.repo.backup(tmp_path / "a.img").snapshot
    monkeypatch.chdir(tmp_path)
    assert rig.repo.find("a.img") == snapshot


@pytest.fixture
def machine():
    disks = {"vda": SparseVolume.of(noise(3 * BLOCK)), "vdb": SparseVolume.of(b"small")}
    return TrackingSource(disks, "vm", {"domain.xml": b"<domain/>", "empty": b""})


def test_members_and_attachments_are_restored_into_a_directory(rig, machine, tmp_path):
    rig.repo.restore(rig.backup(machine).snapshot, tmp_path / "vm")
    expected = {name: volume.bytes() for name, volume in machine.volumes.items()}
    files = {path.name: path.read_bytes() for path in (tmp_path / "vm").iterdir()}
    assert files == expected | machine.attachments
    with pytest.raises(VolumeError, match="not empty"):
        rig.repo.restore("disk", tmp_path / "vm")


def test_a_stream_takes_one_member_by_name(rig, machine):
    rig.backup(machine)
    assert rig.streamed("disk", "vdb") == b"small"
    for member in (None, "vdc"):
        with pytest.raises(UsageError, match="vda, vdb"):
            rig.streamed("disk", member)


def test_each_member_follows_its_own_parent(rig, machine):
    old = rig.backup(machine).snapshot
    machine.volumes = {"vdc": SparseVolume.of(b"added"), "vda": machine.volumes["vda"]}
    machine.volumes["vda"].write(b"new", BLOCK)
    result = rig.backup(machine)
    assert result.tracking == {"vdc": "the parent has no such volume", "vda": "used"}
    changes = {m.name: m.change for m in rig.repo.diff(old, result.snapshot).members}
    assert changes == {"vda": "changed", "vdb": "removed", "vdc": "added"}
    assert rig.repo.verify("disk", against=machine).ok


def test_members_of_one_name_from_two_sources_are_kept_apart(rig):
    sources = [PlainSource(SparseVolume.of(text.encode()), text) for text in ("one", "two")]
    snapshot = rig.repo.backup(sources).snapshot
    assert [rig.streamed(snapshot, name) for name in ("disk", "disk.2")] == [b"one", b"two"]


class BadToken(PlainSource):
    def captured(self, name, volume):
        return replace(super().captured(name, volume), token="\udc80")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (PlainSource({"../up": SparseVolume(1)}), {}),
        (PlainSource({}), {}),
        (PlainSource(SparseVolume(1), attachments={"disk": b""}), {}),
        (PlainSource(SparseVolume(1), "\udc80"), {}),
        (BadToken(SparseVolume(1)), {}),
        (SparseVolume(1 << 61), {}),
        (SparseVolume(1), {"name": "latest"}),
        (SparseVolume(1), {"name": " "}),
        (SparseVolume(1), {"tags": [""]}),
        (SparseVolume(1), {"compression": 0}),
        (SparseVolume(1), {"block_size": 3 * BLOCK}),
    ],
)
def test_what_cannot_be_recorded_is_refused_before_anything_is_stored(rig, source, options):
    with pytest.raises(UsageError):
        rig.backup(source, **options)
    assert rig.store.requests("put") == []


def test_stats_add_up_the_snapshots_and_the_objects(rig):
    for name in "aab":
        rig.backup(SparseVolume(10 * BLOCK, {0: b"data"}), name)
    stats = rig.repo.stats()
    assert (stats.snapshots, stats.names) == (3, 2)
    assert (stats.bytes_protected, stats.bytes_data) == (30 * BLOCK, 3 * BLOCK)
    assert stats.bytes_stored == sum(map(len, rig.memory.objects.values()))


def test_a_file_whose_path_is_not_utf8_is_found_by_it(rig, tmp_path):
    path = tmp_path / "\udc80"
    path.write_bytes(b"content")
    rig.repo.backup(path)
    assert rig.streamed(str(path)) == b"content"


@pytest.mark.parametrize("target", ["absent/out", "absent/out/"])
def test_a_dry_run_refuses_a_target_whose_directory_is_missing(rig, tmp_path, target):
    rig.backup(SparseVolume.of(b"content"))
    with pytest.raises(VolumeError, match="No such file or directory; check the path"):
        rig.repo.restore("disk", f"{tmp_path}/{target}", dry_run=True)


@pytest.mark.slow
def test_of_two_members_that_shared_a_name_each_follows_its_own_source(rig):
    volumes = {name: SparseVolume.numbered(2000) for name in ("a", "b", "c")}
    volumes["b"].write(b"differs", 77 * BLOCK)
    sources = {name: PlainSource(volume, name) for name, volume in volumes.items()}
    both = rig.repo.backup([sources["a"], sources["b"]], name="both").snapshot
    assert rig.repo.verify(both, against=sources["b"]).ok
    for name, tracking in [("b", "used"), ("c", "the parent has no such volume")]:
        result = rig.backup(sources[name], name, parent=both, changed=[])
        assert result.tracking == {"disk": tracking}
        assert rig.restored(name) == volumes[name].content()


def test_a_restore_to_a_file_says_that_it_leaves_the_attachments_out(rig, tmp_path):
    rig.backup(PlainSource(SparseVolume.of(b"content"), attachments={"domain.xml": b"<domain/>"}))
    (warning,) = rig.repo.restore("disk", tmp_path / "out").warnings
    assert warning.startswith("domain.xml can be restored only to a directory")


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [(b"a raw disk", "", "is a qcow2 image"), (b"QFI\xfb file", "qcow2:", "is of an image file")],
)
def test_an_image_and_the_disk_in_it_are_not_overwritten_with_each_other(
    rig, tmp_path, content, kind, message
):
    rig.backup(SparseVolume.of(content))
    (tmp_path / "image").write_bytes(b"QFI\xfb header")
    with pytest.raises(VolumeError, match=message):
        rig.repo.restore("disk", f"{kind}{tmp_path}/image", overwrite=True)
    assert (tmp_path / "image").read_bytes() == b"QFI\xfb header"
