"""Whatever a tracker says, an incremental holds what a full read would."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from blockhaul import CancelledError, KeyFile, Observer, Repository
from blockhaul.kubernetes.mover.marks import Marks
from blockhaul.kubernetes.mover.source import ClaimsSource
from tests.kubernetes.mover.rig import KIB, MIB, UNTRACKED, back_up, noise, source_volume
from tests.support.kube.metadata import VARIABLE, encode_reply
from tests.support.kube.storage import differences

BLOCK = 16 * KIB


class Disk:
    """A file in place of a device, whose states the service compares."""

    def __init__(self, repository, service, path):
        self.repository, self.service, self.path = repository, service, path
        self.content = bytearray(noise(256 * KIB) + bytes(768 * KIB))
        self.states = {None: b""}
        service.answer = self.answer

    def answer(self, call, context):
        now = self.states[call.target]
        spans = differences(self.states[call.base], now, 512)
        yield encode_reply(VARIABLE, len(now), [(start, end - start) for start, end in spans])

    def source(self, handle, **fields):
        self.states[handle] = bytes(self.content)
        self.path.write_bytes(self.content)
        fields = {"snapshot": handle, "handle": handle, "tracker": self.service.tracker} | fields
        return ClaimsSource(back_up(source_volume(self.path, **fields)), "apps", BLOCK)

    def back_up(self, handle, **fields):
        result = self.repository.backup(self.source(handle, **fields))
        full = self.repository.backup(self.path, name=f"all of {handle}")
        assert result.snapshot.members[0].root == full.snapshot.members[0].root
        return result


@pytest.fixture
def repository(tmp_path):
    key = KeyFile.generate(tmp_path / "key")
    with Repository.create(tmp_path / "repository", key, block_size=BLOCK) as opened:
        yield opened


@pytest.fixture
def disk(repository, service, tmp_path):
    return Disk(repository, service, tmp_path / "device")


def test_a_full_reads_what_is_allocated_and_an_incremental_what_changed(disk, service):
    assert disk.back_up("first").bytes_read == 256 * KIB
    disk.content[BLOCK : 2 * BLOCK] = bytes(BLOCK)
    disk.content[900 * KIB] = 1
    service.calls.clear()
    result = disk.back_up("second", base_handle="first")
    assert (result.tracking, result.warnings) == ({"disk": "used"}, ())
    assert result.bytes_read <= (2 + 8) * BLOCK  # and the engine's spot checks
    assert [call.base for call in service.calls] == ["first"]


def test_the_holes_of_a_grown_disk_are_not_read(disk):
    disk.back_up("first")
    disk.content += bytes(4 * MIB - 512) + noise(512)
    result = disk.back_up("second", base_handle="first")
    assert result.tracking == {"disk": "used"}
    assert result.bytes_read <= (1 + 8) * BLOCK


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"base_handle": None}, "the VolumeSnapshot of the last backup is gone"),
        ({"base_handle": "other"}, "the VolumeSnapshot of the last backup is gone"),
        ({"claim_uid": "new"}, "the last backup was of another PVC, or it was made anew"),
        ({"driver": "new"}, "the last backup was of another PVC, or it was made anew"),
        ({"tracker": UNTRACKED}, "the driver does not track changes"),
    ],
)
def test_in_any_doubt_all_is_read_and_the_result_says_why(disk, service, fields, reason):
    disk.back_up("first")
    disk.content[5] ^= 1
    result = disk.back_up("second", **{"base_handle": "first"} | fields)
    assert result.tracking == {"disk": reason}
    assert not any(call.base for call in service.calls)


def test_a_handle_that_the_driver_gives_out_again_does_not_pass_for_the_same_snapshot(disk):
    disk.back_up("7", snapshot="monday", tracker=UNTRACKED)
    disk.content[900 * KIB] = 1
    assert disk.back_up("7", snapshot="tuesday", tracker=UNTRACKED).bytes_read == MIB


def test_a_service_that_fails_costs_a_read_of_the_whole_device(disk, service):
    disk.back_up("first")
    disk.content[900 * KIB] = 1

    def answer(call, context):
        yield encode_reply(VARIABLE, MIB, [(0, 512)])
        context.abort(StatusCode.NOT_FOUND, "flattened")

    service.answer = answer
    result = disk.back_up("second", base_handle="first")
    assert result.tracking == {"disk": "the SnapshotMetadata service gave NOT_FOUND: flattened"}
    assert result.bytes_read == MIB


def test_data_that_is_said_to_be_a_hole_is_found(disk, service):
    service.answer = lambda call, context: [encode_reply(VARIABLE, MIB, [(128 * KIB, BLOCK)])]
    [warning] = disk.back_up("first").warnings
    assert "there is data near byte 0, said to be a hole" in warning


def test_a_service_that_says_nothing_changed_is_not_taken_at_its_word(disk, service):
    disk.back_up("first")
    disk.content[:] = noise(256 * KIB, seed=1) + bytes(768 * KIB)
    disk.content[900 * KIB] = 1
    lie = encode_reply(VARIABLE, MIB, [(0, 256 * KIB)])  # that a few spots would not show
    service.answer = lambda call, context: [] if call.base else [lie]
    result = disk.back_up("second", base_handle="first")
    assert "though it was said not to" in result.tracking["disk"]


@pytest.mark.slow
def test_a_second_attempt_goes_on_from_the_first_one_s_checkpoint(disk, repository, tmp_path):
    class Stopper(Observer):
        def progress(self, progress):
            if any(path.is_file() for path in (tmp_path / "repository/snapshots").rglob("*")):
                raise CancelledError

    disk.content = bytearray(noise(MIB) * 48)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blockhaul.runtime.job._PROGRESS_INTERVAL", 0)
        with pytest.raises(CancelledError):
            repository.backup(disk.source("first"), checkpoint_every=0, observer=Stopper())
    result = disk.back_up("first")
    assert result.resumed
    assert result.bytes_read < len(disk.content)


@pytest.mark.parametrize(("age", "bytes_read"), [(1, 1000), (6, 0)])
def test_a_file_that_changed_just_before_a_snapshot_is_read_again(
    repository, tmp_path, age, bytes_read, monkeypatch
):
    monkeypatch.setattr("blockhaul.trees.walk._TICK", -1)  # the file is not that old
    (folder := tmp_path / "volume").mkdir()
    (folder / "file").write_bytes(noise(1000))
    volume = source_volume(folder, member="data", mode="Filesystem")
    task = back_up(volume, time=datetime.now(UTC) + timedelta(minutes=age))
    first, second = (repository.backup(ClaimsSource(task, "apps", BLOCK)) for _ in range(2))
    assert second.bytes_read == bytes_read
    assert first.snapshot.members == second.snapshot.members


def test_the_snapshot_has_the_instant_that_the_operator_took(repository, tmp_path, monkeypatch):
    (tmp_path / "device").write_bytes(b"data")
    instant = datetime(2026, 3, 4, 5, 6, 7, 890123, UTC)
    task = back_up(source_volume(tmp_path / "device"), time=instant, frozen=True, hooked=True)
    snapshot = repository.backup(ClaimsSource(task, "apps", BLOCK)).snapshot
    assert (snapshot.time, snapshot.consistency) == (instant, "frozen+hooked")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["another pod"] * 5))
    assert not any(
        "made on" in each for each in repository.backup(ClaimsSource(task, "apps", BLOCK)).warnings
    )


RANGES = st.tuples(st.integers(0, 120), st.integers(0, 40))


@settings(max_examples=60)
@given(st.lists(RANGES, max_size=5), RANGES)
def test_marks_are_the_blocks_that_ranges_touch(ranges, asked):
    marks = Marks(101, 8)
    for each in ranges:
        marks.add(*each)
    touched = {at // 8 for start, size in ranges for at in range(start, min(start + size, 101))}
    within = range(asked[0], min(sum(asked), 101))
    for extents, wanted in [(marks.marked(*asked), True), (marks.unmarked(*asked), False)]:
        found = [at for extent in extents for at in range(extent.offset, extent.end)]
        assert found == [at for at in within if (at // 8 in touched) == wanted]


def test_the_marks_of_a_huge_volume_are_coarser():
    marks = Marks(1 << 50, BLOCK)
    marks.add((1 << 49) + 5, 1)
    assert list(marks.marked(0, 1 << 50)) == [(1 << 49, 1 << 28)]
