"""Backing up EBS snapshots: names, tracking, paging, tokens and faults."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import CancelledError, UntrackedError, UsageError, VolumeError, open_source
from blockhaul.runtime.buffers import GIB, KIB
from blockhaul.volumes.ebs import client, listing, snapshots, volume
from blockhaul.volumes.source import Request
from tests.sources.contract import tracking
from tests.support import ebs
from tests.support.ebs import BLOCK, NO_VOLUME, PER_GIB, ApiError, invalid
from tests.support.rig import Rig, own_budget
from tests.support.volumes import SparseVolume, noise

GET, LIST, CHANGED = "GetSnapshotBlock", "ListSnapshotBlocks", "ListChangedBlocks"
DESCRIBE = "DescribeSnapshots"


def blocks(*indexes, seed=0):
    return {index: noise(4 * KIB, seed * 1000 + index) * 128 for index in indexes}


def back_up(rig, snapshot, locator=None, **options):
    """And check the backup against the snapshot."""
    result = rig.repo.backup(locator or snapshot.locator, budget=own_budget(), **options)
    writes = {index * BLOCK: data for index, data in snapshot.blocks.items()}
    assert rig.restored(result.snapshot) == SparseVolume(snapshot.gibibytes * GIB, writes).content()
    return result


@contextlib.contextmanager
def captured(locator, **more):
    source, request = open_source(locator), Request(None, lambda message: None, **more)
    with source.claim(request), source.capture(request) as capture:
        yield capture.volumes[0]


def read(member, offset, length):
    buffer = bytearray(b"\xff" * length)
    member.volume.read_into(memoryview(buffer), offset)
    return bytes(buffer)


@pytest.mark.slow
def test_the_next_snapshot_of_a_volume_finds_its_parent_and_fetches_no_block_twice(aws, rig):
    first = aws.add(blocks(*range(12), 2047))
    assert back_up(rig, first).snapshot.name == "ebs:vol-0a1"
    assert aws.fetched == dict.fromkeys(first.blocks, 1)
    aws.fetched.clear()
    result = back_up(rig, aws.add(first.blocks | blocks(3, 900, seed=1)))
    assert (tracking(result), result.warnings, aws.calls[CHANGED]) == ("used", (), 1)
    assert {3, 900} <= aws.fetched.keys()
    assert set(aws.fetched.values()) == {1}
    assert len(aws.fetched) <= 2 + 8


def test_small_reads_from_many_threads_share_one_fetch(aws):
    snapshot = aws.add(blocks(0, 2))
    with captured(snapshot.locator) as member, ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda n: read(member, n * 48 * KIB, 48 * KIB), range(32))
        assert b"".join(parts) == snapshot.read(3 * BLOCK)
    assert aws.fetched == {0: 1, 2: 1}


def test_the_blocks_of_one_read_are_fetched_side_by_side(aws):
    snapshot, all_eight = aws.add(blocks(*range(8))), threading.Barrier(8, timeout=20)
    aws.on_request = lambda operation: operation == GET and all_eight.wait()
    with captured(snapshot.locator) as member:
        assert read(member, 0, 8 * BLOCK) == snapshot.read(8 * BLOCK)


def test_changed_blocks_are_read_with_no_listing_of_the_whole_snapshot(aws):
    first = aws.add(blocks(*range(9)))
    second = aws.add(first.blocks | blocks(1, 2, 7, seed=1))
    with captured(first.locator) as member:
        token = member.token
    aws.page_sizes = lambda most: 2
    with captured(second.locator) as member:
        changes = list(member.changes_since(token))
        assert changes == [(BLOCK, 2 * BLOCK), (7 * BLOCK, BLOCK)]
        assert [list(member.volume.extents(*each)) for each in changes] == [[c] for c in changes]
        assert read(member, 7 * BLOCK, BLOCK) == second.blocks[7]
    assert (aws.calls[LIST], aws.calls[CHANGED]) == (0, 5)


@pytest.mark.parametrize("block_size", [16 * KIB, 4096 * KIB])
@pytest.mark.slow
def test_a_volume_of_64_tib_costs_only_its_data_at_any_block_size(aws, block_size):
    rig, last = Rig(block_size), 65536 * PER_GIB - 1
    first = aws.add(blocks(0, 1, last), gibibytes=65536)
    back_up(rig, first)
    second = aws.add(first.blocks | blocks(last - 1), gibibytes=65536)
    assert tracking(back_up(rig, second)) == "used"
    assert aws.calls.total() < 30


@pytest.mark.slow
def test_a_grown_volume_an_older_snapshot_and_the_same_one_again_are_tracked(aws, rig):
    small = aws.add(blocks(0, 5))
    large = aws.add(small.blocks | blocks(5, 6, 3000, seed=1), gibibytes=2)
    back_up(rig, small)
    assert [tracking(back_up(rig, each)) for each in (large, small, small)] == ["used"] * 3


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda aws, base: aws.snapshots.pop(base.id), "has been deleted"),
        (lambda aws, base: setattr(base, "lineage", "other"), "not of the same lineage"),
        (lambda aws, base: setattr(base, "tier", "archive"), "archive"),
        (lambda aws, base: aws.denied.add(CHANGED), "ebs:ListChangedBlocks (AccessDenied"),
    ],
    ids=["deleted", "unrelated", "archived", "denied"],
)
@pytest.mark.slow
def test_a_base_that_cannot_be_compared_means_a_full_read_that_says_why(aws, rig, trouble, reason):
    base = aws.add(blocks(0, 1))
    back_up(rig, base)
    trouble(aws, base)
    result = back_up(rig, aws.add(blocks(1, 2, seed=1)))
    assert reason in tracking(result)
    assert result.warnings == (f"reading all of vol-0a1, because {tracking(result)}",)


@pytest.mark.parametrize("token", ["", "rbd:1:2", "ebs:us-east-1:{}", "ebs:eu-north-1:../x", "{}"])
def test_a_token_from_elsewhere_is_not_trusted(aws, token):
    snapshot = aws.add({})
    with captured(snapshot.locator) as member, pytest.raises(UntrackedError, match="the parent"):
        member.changes_since(token.format(snapshot.id))
    assert not aws.calls[CHANGED]


@pytest.mark.slow
def test_more_changed_runs_than_the_limit_mean_a_full_read(aws, rig, monkeypatch):
    monkeypatch.setattr(volume, "MAX_CHANGED_RUNS", 2)
    back_up(rig, aws.add({}))
    assert "more than 2 places" in tracking(back_up(rig, aws.add(blocks(0, 2, 4))))


def test_a_base_deleted_during_the_backup_does_not_stop_it(aws, rig):
    def delete():
        del aws.snapshots[base.id]
        aws.block_epoch += 1

    base = aws.add({})
    back_up(rig, base)
    aws.faults[GET].append(delete)
    assert tracking(back_up(rig, aws.add(blocks(0, 1, 9)))) == "used"


@pytest.mark.parametrize("why", ["is a copy", "without ec2:DescribeSnapshots"])
@pytest.mark.slow
def test_with_no_known_volume_a_name_is_asked_for_and_gives_tracking(aws, rig, why):
    volume_id = NO_VOLUME if "copy" in why else "vol-0a1"
    aws.denied = set() if "copy" in why else {DESCRIBE}
    first = aws.add(blocks(0), volume_id, lineage="one")
    result = back_up(rig, first)
    assert result.snapshot.name == first.locator
    assert [why in each and "--name" in each for each in result.warnings] == [True]
    assert back_up(rig, first, name="db").warnings == ()
    second = aws.add(first.blocks | blocks(4), volume_id, lineage="one")
    assert tracking(back_up(rig, second, name="db")) == "used"


def test_the_volumes_of_one_backup_each_find_their_parent_in_any_order(aws, rig):
    for names in (["vol-1", "vol-2"], ["vol-2", "vol-1"]):
        result = rig.repo.backup([aws.add(blocks(0), name).locator for name in names], name="vm")
    assert result.tracking == {"vol-1": "used", "vol-2": "used"}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"state": "pending"}, "is pending.*aws ec2 wait snapshot-completed"),
        ({"tier": "archive"}, "is archived.*restore-snapshot-tier"),
        ({"state": "error"}, "has failed"),
        ({"state": "recoverable"}, "Recycle Bin"),
    ],
)
@pytest.mark.slow
def test_a_snapshot_that_cannot_be_read_is_refused_with_the_next_step(aws, rig, state, message):
    snapshot = aws.add(blocks(0), **state)
    with pytest.raises(VolumeError, match=message):
        rig.repo.backup(snapshot.locator)
    aws.denied.add(DESCRIBE)
    with pytest.raises(VolumeError, match="check that it is completed, and is not archived"):
        rig.repo.backup(snapshot.locator)
    assert not rig.ids()


@pytest.mark.parametrize(
    ("locator", "message"),
    [("ebs:snap-0bad", "does not exist.*in eu-north-1"), ("ebs:vol-0bad", "no snapshot of vol")],
)
def test_what_is_not_there_is_refused(aws, rig, locator, message):
    with pytest.raises(VolumeError, match=message):
        rig.repo.backup(locator)


@pytest.mark.parametrize(
    "text", ["", "new", "snap-", "snap-XY", "snap-1\n", "snap-1/../2", "vol-*", NO_VOLUME]
)
def test_a_misspelt_source_is_refused_with_no_request(aws, text):
    with pytest.raises(UsageError, match="names no EBS snapshot"):
        open_source(f"ebs:{text}")
    assert not aws.calls


def test_a_volume_means_its_newest_snapshot_and_a_stale_one_is_refused(aws, rig):
    aws.page_sizes = lambda most: 2
    newest = [aws.add(blocks(0, seed=seed)) for seed in range(5)][-1]
    aws.add(blocks(1), "vol-0b2")
    assert back_up(rig, newest, "ebs:vol-0a1").warnings == ()
    with pytest.raises(VolumeError, match=f"still {newest.id} of 2024-01-01 00:00 UTC"):
        rig.repo.backup("ebs:vol-0a1")
    aws.add({}, state="error")
    with pytest.raises(VolumeError, match="has failed"):
        rig.repo.backup("ebs:vol-0a1")


def test_the_pre_command_may_make_the_snapshot_and_the_post_command_does_not_wait_for_it(
    aws, rig, tmp_path
):
    def play_ec2(operation):
        if (tmp_path / "pre").exists():
            aws.snapshots[new.id] = new
            polls.append((tmp_path / "post").exists())

    old, polls = aws.add(blocks(0)), []
    back_up(rig, old)
    new = aws.add(old.blocks | blocks(1), state="pending", outcome="completed", polls=3)
    del aws.snapshots[new.id]
    aws.on_request = play_ec2
    hooks = {f"{when}_command": f"touch {tmp_path}/{when}" for when in ("pre", "post")}
    result = back_up(rig, new, "ebs:vol-0a1", **hooks)
    assert (tracking(result), polls[:4]) == ("used", [False, True, True, True])
    assert result.warnings == (f"EBS snapshot {new.id} is pending; waiting until it completes",)


def test_credentials_that_cannot_find_the_snapshot_stop_before_the_pre_command(aws, rig, tmp_path):
    aws.denied.add(DESCRIBE)
    with pytest.raises(VolumeError, match="allow ec2:DescribeSnapshots"):
        rig.repo.backup("ebs:vol-0a1", pre_command=f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("outcome", "message"), [("error", "has failed"), (None, "still pending")])
@pytest.mark.slow
def test_waiting_for_a_snapshot_that_never_completes_ends(aws, rig, monkeypatch, outcome, message):
    monkeypatch.setattr(snapshots, "PENDING_PATIENCE", 60 if outcome else 0)
    aws.add(blocks(0), state="pending", outcome=outcome, polls=2)
    with pytest.raises(VolumeError, match=message):
        rig.repo.backup("ebs:vol-0a1")
    assert not rig.ids()


def test_short_and_empty_pages_and_expired_tokens_lose_nothing(aws, rig):
    def expire():
        aws.block_epoch += 1
        aws.page_epoch += 1

    sizes = itertools.cycle([0, 2, 0, 0, 1])
    aws.page_sizes = lambda most: next(sizes)
    first = aws.add(blocks(*range(0, 30, 3)))
    for operation in (LIST, CHANGED, GET):
        aws.faults[operation] += [None, None, expire, None, None, None, None, expire]
    back_up(rig, first)
    assert tracking(back_up(rig, aws.add(first.blocks | blocks(1, 27, 99, seed=1)))) == "used"
    assert not any(aws.faults.values())


@pytest.mark.parametrize(("operation", "kind"), [(GET, "BLOCK"), (LIST, "PAGE")])
def test_a_token_is_renewed_ten_times_in_a_row_and_no_more(aws, operation, kind):
    snapshot, expired = aws.add(blocks(0)), invalid(f"INVALID_{kind}_TOKEN")
    with captured(snapshot.locator) as member:
        aws.faults[operation] += [expired] * 11
        with pytest.raises(VolumeError, match=f"{expired.reason}.*; try again later"):
            read(member, 0, BLOCK)
        assert not aws.faults[operation]
        aws.faults[operation] += [expired] * 10
        assert read(member, 0, BLOCK) == snapshot.block(0)


@pytest.mark.slow
def test_a_backup_ends_even_if_each_listing_voids_all_earlier_tokens(aws, rig):
    aws.listing_voids_tokens, aws.page_sizes = True, lambda most: 2
    first = aws.add(blocks(*range(16)))
    back_up(rig, first)
    assert tracking(back_up(rig, aws.add(first.blocks | blocks(1, 5, 9, seed=1)))) == "used"


def test_a_listing_keeps_few_tokens_and_answers_rightly_in_any_order(monkeypatch):
    class Token(str):
        def __del__(self):
            alive.remove(id(self))

    def request(paging):
        start = int(paging.get("NextToken") or paging["StartingBlockIndex"])
        rest = [index for index in written if index >= start]
        count = rng.randint(0, 20)
        entries = [(index, Token(index)) for index in rest[:count]]
        alive.update(id(token) for _, token in entries)
        return entries, str(rest[count]) if rest[count:] else None

    monkeypatch.setattr(listing, "KEPT_TOKENS", 100)
    rng, alive = random.Random(1), set()
    written = sorted(rng.sample(range(1500), 1000))
    pages = listing.Listing(request, threading.Lock())
    for start in (rng.randrange(1600) for _ in range(300)):
        end = start + rng.choice([0, 1, 5, 200])
        found = [index for run in pages.runs(start, end) for index in run]
        assert found == [index for index in written if start <= index < end]
        assert pages.token(start) == (str(start) if start in written else None)
        pages.forget(rng.randrange(1600))
        assert len(alive) <= 100


@pytest.mark.parametrize(
    ("reply", "message"),
    [(([(2, "a"), (1, "b")], None), "out of order"), (([], "same"), "repeats an empty page")],
)
def test_a_listing_that_breaks_the_rules_is_an_error(reply, message):
    with pytest.raises(VolumeError, match=message):
        listing.Listing(lambda paging: reply, threading.Lock()).token(0)


def test_throttling_server_errors_broken_replies_and_bad_checksums_are_retried(aws, rig):
    passing = [
        ApiError("RequestThrottledException", "ACCOUNT_THROTTLED"),
        ApiError("RequestThrottleException", status=400),
        ApiError("ThrottlingException"),
        ApiError("InternalServerException"),
        ebs.LOST,
        ebs.CUT,
    ]
    aws.faults[LIST] += passing
    aws.faults[CHANGED] += passing
    aws.faults[GET] += [*passing, ebs.FLIPPED, ebs.FLIPPED, ebs.HTML]
    aws.faults[DESCRIBE] += [ApiError("RequestLimitExceeded", status=503), ebs.LOST, ebs.HTML]
    first = aws.add(blocks(0, 1))
    assert back_up(rig, first).snapshot.name == "ebs:vol-0a1"
    assert tracking(back_up(rig, aws.add(first.blocks | blocks(2)))) == "used"
    assert not any(aws.faults.values())


@pytest.mark.parametrize(
    ("operation", "fault", "message"),
    [
        (GET, ebs.FLIPPED, "block 0 of snap-.* does not match its checksum; gave up"),
        (GET, ApiError("RequestThrottledException"), "throttling.*raise the EBS quotas"),
        (GET, invalid("INVALID_BLOCK_TOKEN"), "INVALID_BLOCK_TOKEN"),
        (GET, ApiError("AccessDeniedException", "DEPENDENCY_ACCESS_DENIED"), "KMS key"),
        (GET, ApiError("AccessDeniedException"), "allow ebs:GetSnapshotBlock"),
        (GET, ApiError("ResourceNotFoundException"), "check its id"),
        (LIST, invalid("INVALID_PAGE_TOKEN"), "INVALID_PAGE_TOKEN"),
        (LIST, ebs.HTML, "cannot be right"),
    ],
)
@pytest.mark.slow
def test_a_lasting_fault_makes_no_snapshot(aws, rig, monkeypatch, operation, fault, message):
    monkeypatch.setattr(client, "FAULT_PATIENCE", 0.01)
    monkeypatch.setattr(client, "THROTTLING_PATIENCE", 0.01)
    aws.faults[operation] += [fault] * 1000
    with pytest.raises(VolumeError, match=message):
        rig.repo.backup(aws.add(blocks(0)).locator)
    assert not rig.ids()


def test_a_job_that_is_stopped_retries_no_more(aws):
    def sleep(seconds):
        if aws.calls[GET] == 3:
            raise CancelledError("stopped")

    aws.faults[GET] += [ApiError("RequestThrottledException")] * 10
    with captured(aws.add(blocks(0)).locator, sleep=sleep) as member, pytest.raises(CancelledError):
        read(member, 0, 1)
    assert aws.calls[GET] == 3
