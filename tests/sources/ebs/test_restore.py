"""Restoring into a new EBS snapshot."""

import contextlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from blockhaul import CancelledError, DamageError, UsageError, VolumeError
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.ebs import ledger, snapshots, writer
from blockhaul.volumes.ebs.backend import BACKEND
from tests.sources.contract import Site
from tests.support import ebs
from tests.support.ebs import BLOCK, KMS_KEY, PER_GIB, ApiError, invalid
from tests.support.volumes import SparseVolume, noise

START, PUT, COMPLETE = "StartSnapshot", "PutSnapshotBlock", "CompleteSnapshot"
DESCRIBE = "DescribeSnapshots"
GAPPED = noise(BLOCK, 1) + bytes(BLOCK) + noise(BLOCK, 2) + bytes(128 * KIB) + noise(5000, 3)


def restore(aws, rig, locator="ebs:new", data=GAPPED):
    """And check that the snapshot is completed, and reads as the data and then zeros."""
    result = rig.repo.restore(rig.backup(SparseVolume.of(data)).snapshot, locator)
    (made,) = aws.snapshots.values()
    assert (result.created, made.state, made.gibibytes) == (made.locator, "completed", 1)
    assert made.read(len(data) + MIB) == data + bytes(MIB)
    return made, result


def target(size=GIB, job=None):
    return BACKEND.target("ebs:new", size, TargetRules(), job or Job())


def test_a_restore_puts_each_block_with_data_once_and_waits_for_completion(aws, rig):
    aws.polls_to_complete = 3
    made, result = restore(aws, rig)
    assert (sorted(made.blocks), aws.calls[PUT]) == ([0, 2, 3], 3)
    assert [f"{GIB - len(GAPPED)} bytes of zeros" in each for each in result.warnings] == [True]


@pytest.mark.parametrize("size", [0, 1, 511, 4097, 1_572_864])
@pytest.mark.slow
def test_any_size_is_padded_with_zeros(aws, rig, size):
    made, _ = restore(aws, rig, data=noise(size))
    assert len(made.blocks) == max(1, -(-size // BLOCK))


@pytest.mark.parametrize(("size", "gibibytes"), [(GIB, 1), (GIB + 1, 2), (65536 * GIB, 65536)])
@pytest.mark.slow
def test_the_size_is_rounded_up_to_gib_and_a_backup_of_it_is_the_same(aws, rig, size, gibibytes):
    volume = SparseVolume(size, {size - 3: b"end"})
    created = rig.repo.restore(rig.backup(volume).snapshot, "ebs:new").created
    volume.resize(gibibytes * GIB)
    assert rig.restored(rig.repo.backup(created).snapshot) == volume.content()


@pytest.mark.slow
def test_every_block_of_zeros_is_written_where_the_account_encrypts(aws, rig):
    aws.encrypts_by_default = True
    made, result = restore(aws, rig)
    assert len(made.blocks) == aws.calls[PUT] == PER_GIB
    assert (result.bytes_zeroed, made.encrypted) == (GIB - 3 * BLOCK, True)


@pytest.mark.slow
@pytest.mark.parametrize("query", ["encrypted=true", f"kms-key={KMS_KEY}", "write-zeros=true"])
def test_zeros_are_written_wherever_the_result_may_be_encrypted(aws, rig, query, monkeypatch):
    def fill_a_few(self):  # a whole GiB takes long, and the test above does that
        self.size = 8 * BLOCK
        return fill_gaps(self)

    fill_gaps = writer.SnapshotWriter._fill_gaps
    monkeypatch.setattr(writer.SnapshotWriter, "_fill_gaps", fill_a_few)
    made, result = restore(aws, rig, f"ebs:new?{query}")
    assert (sorted(made.blocks), result.bytes_zeroed) == ([*range(8)], 5 * BLOCK)
    assert made.encrypted == ("zeros" not in query)
    assert made.started_with.get("KmsKeyArn") == (KMS_KEY if "kms" in query else None)


def test_the_users_text_arrives_as_typed(aws, rig):
    made, _ = restore(aws, rig, 'ebs:new?description=a+b %26 "é"&tag=Name=x=y&tag=k%3D&tag=tag=1')
    assert made.started_with["Description"] == 'a+b & "é"'
    tags = [(tag["Key"], tag["Value"]) for tag in made.started_with["Tags"]]
    assert tags == [("Name", "x=y"), ("k=", ""), ("tag", "1")]


@pytest.mark.parametrize(
    ("locator", "message"),
    [
        ("ebs:snap-01", "restore to ebs:new"),
        ("ebs:vol-01", "restore to ebs:new"),
        ("ebs:new?kms=1", "no option 'kms'"),
        ("ebs:new?kms-key=alias/x", "ARN"),
        ("ebs:new?kms-key=", "1 to 255"),
        (f"ebs:new?kms-key={KMS_KEY}&encrypted=false", "contradicts"),
        ("ebs:new?encrypted=yes", "true or false"),
        ("ebs:new?encrypted=true&encrypted=false", "twice"),
        ("ebs:new?description=%ff", "UTF-8"),
        pytest.param("ebs:new?description=" + "x" * 256, "1 to 255", id="long"),
        pytest.param("ebs:new?" + "".join(f"tag={n}&" for n in range(51)), "50 tags", id="tags"),
    ],
)
def test_a_misspelt_target_is_refused_with_no_request(aws, locator, message):
    with pytest.raises(UsageError, match=message):
        BACKEND.target(locator, GIB, TargetRules(overwrite=True), Job()).__enter__()
    assert not aws.calls


def test_a_volume_over_64_tib_is_refused_with_no_request(aws):
    with pytest.raises(VolumeError, match="at most 64 TiB"):
        target(65536 * GIB + 1).__enter__()
    assert not aws.calls


def test_a_dry_run_checks_the_credentials_and_starts_nothing(aws, rig):
    snapshot = rig.backup(SparseVolume.of(noise(MIB))).snapshot
    result = rig.repo.restore(snapshot, "ebs:new", dry_run=True)
    assert (result.created, result.bytes_written) == (None, MIB)
    aws.denied.add(DESCRIBE)
    for dry_run in (True, False):
        with pytest.raises(VolumeError, match="allow ec2:DescribeSnapshots"):
            rig.repo.restore(snapshot, "ebs:new", dry_run=dry_run)
    assert list(aws.calls) == [DESCRIBE]


def test_parts_in_any_order_from_many_threads_are_gathered(aws, monkeypatch):
    monkeypatch.setattr(ledger, "CACHE_SIZE", 64 * KIB)
    rng, expected = random.Random(1), bytearray(noise(16 * BLOCK))
    edges = sorted({0, len(expected), *rng.sample(range(len(expected)), 60)})
    parts = rng.sample(list(pairwise(edges)), len(edges) - 1)
    for start, end in parts[:6]:
        expected[start:end] = bytes(end - start)
    with target() as opened, ThreadPoolExecutor(8) as pool:
        write, view = opened.volume.write, memoryview(expected)
        list(pool.map(lambda part: write(view[part[0] : part[1]], part[0]), parts[6:]))
        opened.volume.zero(parts[0][0], parts[0][1] - parts[0][0])
    (made,) = aws.snapshots.values()
    assert made.read(len(expected)) == expected
    assert aws.calls[PUT] == len(made.blocks)


@pytest.mark.slow
def test_parts_that_wait_for_the_end_do_not_stay_in_memory():
    def resident():
        with open("/proc/self/statm") as numbers:
            return int(numbers.read().split()[1]) * 4 * KIB

    half, before = memoryview(noise(BLOCK // 2)), resident()
    with contextlib.closing(ledger.Ledger()) as book:
        assert not any(book.add_part(index, 0, half) for index in range(400))
        assert resident() - before < 50 * MIB
        expected = bytes(half) + bytes(BLOCK // 2)
        assert [n for n, block in book.take_incomplete() if block == expected] == [*range(400)]


@pytest.mark.parametrize("lengths", [(BLOCK, BLOCK), (BLOCK, 9), (BLOCK // 2, BLOCK // 2)])
def test_a_range_that_is_written_twice_fails_the_restore(aws, lengths):
    with pytest.raises(VolumeError, match="written twice"), target() as opened:
        [opened.volume.write(memoryview(noise(length)), 0) for length in lengths]
    assert not aws.calls[COMPLETE]


def test_blocks_are_put_side_by_side(aws):
    all_eight = threading.Barrier(8, timeout=60)
    aws.on_request = lambda operation: operation == PUT and all_eight.wait()
    with target() as opened:
        for index in range(8):
            opened.volume.write(memoryview(noise(BLOCK)), index * BLOCK)
    assert aws.calls[PUT] == 8


def test_a_snapshot_that_is_missing_at_first_and_lost_replies_are_borne(aws, rig):
    missing = ApiError("ResourceNotFoundException", "SNAPSHOT_NOT_FOUND")
    throttled = ApiError("RequestThrottledException")
    aws.faults[START] += [ApiError("ConcurrentLimitExceededException"), ebs.LOST]
    aws.faults[PUT] += [*[missing] * 6, throttled, ebs.LOST, invalid("WRITE_REQUEST_TIMEOUT")]
    aws.faults[PUT].append(invalid(message="Failed to read block data"))
    aws.faults[DESCRIBE] += [None, *[ApiError("InvalidSnapshot.NotFound")] * 2]
    aws.faults[COMPLETE] += [missing, throttled, ebs.LOST]
    restore(aws, rig)
    assert not any(aws.faults.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (ApiError("AccessDeniedException"), "allow ebs:PutSnapshotBlock"),
        (ApiError("ResourceNotFoundException"), "refused ebs:PutSnapshotBlock"),
        (invalid("INVALID_BLOCK"), "INVALID_BLOCK"),
    ],
)
@pytest.mark.parametrize("accepted", [0, 2])
@pytest.mark.slow
def test_a_block_that_is_refused_is_the_error_and_nothing_is_completed(
    aws, rig, monkeypatch, fault, message, accepted
):
    monkeypatch.setattr(snapshots, "APPEARANCE_PATIENCE", 0.01)
    monkeypatch.setattr(writer, "REJECTION_PATIENCE", 0.01)
    aws.faults[PUT] += [None] * accepted + [fault] * 1000
    with pytest.raises(VolumeError, match=message):
        restore(aws, rig)
    assert not aws.calls[COMPLETE]


def test_a_damaged_repository_completes_nothing(aws, rig):
    snapshot = rig.backup(SparseVolume.of(GAPPED)).snapshot
    rig.memory.delete(rig.memory.names("data/")[0])
    with pytest.raises(DamageError):
        rig.repo.restore(snapshot, "ebs:new")
    assert not aws.calls[COMPLETE]


def test_a_restore_that_is_stopped_names_the_snapshot_that_it_leaves(aws):
    job = Job()
    with pytest.raises(CancelledError), target(job=job):
        job.fail(CancelledError("stopped"))
    (left,) = aws.snapshots.values()
    assert (left.state, aws.calls[COMPLETE]) == ("pending", 0)
    assert [f"{left.id} was not completed" in each for each in job.warnings] == [True]


def test_a_snapshot_that_ebs_fails_after_its_last_block_is_no_success(aws, rig):
    aws.faults[COMPLETE].append(lambda: next(iter(aws.snapshots.values())).digests.clear())
    with pytest.raises(VolumeError, match="has failed"):
        restore(aws, rig)


def test_a_refused_completion_is_no_success(aws, rig):
    aws.faults[COMPLETE].append(invalid())
    with pytest.raises(VolumeError, match="refused ebs:CompleteSnapshot"):
        restore(aws, rig)


@pytest.mark.slow
def test_the_command_backs_up_restores_and_compares(aws, tmp_path):
    site, source = Site(tmp_path / "site"), aws.add({1: noise(BLOCK)})
    assert site.command("backup", source.locator).returncode == 0
    restored = site.command("restore", "ebs:vol-0a1", "ebs:new?description=again", "--json")
    assert (restored.returncode, restored.stderr) == (0, "")
    created = json.loads(restored.stdout)["created"]
    assert aws.snapshots[created.removeprefix("ebs:")].blocks == source.blocks
    assert site.command("verify", "ebs:vol-0a1", "--against", created).returncode == 0
