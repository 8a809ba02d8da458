"""Each kind of job, on the real engine and a repository in a directory."""

import asyncio
import gc
import mmap
import os
import weakref
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from blockhaul import CancelledError, DamageError, Keep, Repository, TargetExistsError, VolumeError
from blockhaul.fleet.protocol import Backup, Copy, Drill, Prune, Restore, Verify
from blockhaul.fleet.spoke import reports, restore
from blockhaul.fleet.spoke.engine import JobError, Running
from tests.fleet.spoke.fake_hub import until
from tests.fleet.spoke.site import CONTENT, DISKS, OUT


def damage_a_pack(folder):
    pack = max((each for each in folder.rglob("data/**/*") if each.is_file()), key=os.path.getsize)
    content = bytearray(pack.read_bytes())
    content[len(content) // 2] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(content)


def test_a_backup_is_found_again_by_its_job_and_by_no_other(site, repository):
    task = site.backup_task(tags=("nightly", "job:other"))
    assert site.committed(task, "mine") is None
    result = site.run(task, "mine")
    (snapshot,) = repository.snapshots()
    assert (result.snapshot, result.time, result.bytes_new) == (snapshot.id, snapshot.time, 40_000)
    assert snapshot.tags == ("nightly", "job:mine", "order:1")
    site.run(task)
    site.disk.unlink()
    assert site.committed(task, "mine").snapshot == snapshot.id
    assert site.committed(task, "other") is site.committed(task, "mine", key="2") is None


@pytest.fixture
def live_buffers(monkeypatch):
    """Python collects no cycle by itself meanwhile, as in a service that idles."""
    made, live = [], weakref.WeakSet()

    class Watched(mmap.mmap):
        def __init__(self, *arguments, **options):
            made.append(len(self))
            live.add(self)

    monkeypatch.setattr(mmap, "mmap", Watched)
    gc.disable()
    yield live
    gc.enable()
    assert made


def test_a_backup_gives_its_buffers_back_as_it_ends(site, repository, live_buffers):
    repository.backup(site.disk)
    assert not live_buffers


def test_the_buffers_of_jobs_that_failed_do_not_pile_up(site, repository, live_buffers):
    snapshot = site.run(site.backup_task()).snapshot
    damage_a_pack(site.folder / "repo")
    with pytest.raises(DamageError):
        site.run(Restore("main", snapshot, f"{site.out}/new"))
    site.run(Prune("main", free_space=False))
    assert not live_buffers


def test_a_repeated_restore_knows_its_own_work_from_another_file(site, repository):
    task = Restore("main", site.run(site.backup_task()).snapshot, f"{site.out}/new")
    assert site.committed(task, "job") is None
    assert site.run(task).bytes_written == 40_000
    assert (site.out / "new").read_bytes() == CONTENT
    assert site.committed(task, "job").snapshot == task.snapshot
    (site.out / "new").write_bytes(CONTENT[::-1])
    assert site.committed(task, "job") is None
    with pytest.raises(TargetExistsError, match="exists") as refusal:
        site.run(task)
    assert not reports.failure(site.order(task), datetime.now(UTC), refusal.value).retryable


@pytest.fixture
def tree(site, repository):
    """An order to restore one, with a directory that its owner cannot write, and a link."""
    (shut := site.disk.parent / "shut").mkdir()
    (shut / "link").symlink_to(site.disk)
    shut.chmod(0o500)
    made = repository.backup(site.disk.parent).snapshot
    shut.chmod(0o700)
    return Restore("main", made.id, f"{site.out}/new")


def after_each_restore(monkeypatch, then):
    real = Repository.restore

    def restore_and_then(*args, **options):
        done = real(*args, **options)
        then()
        return done

    monkeypatch.setattr(Repository, "restore", restore_and_then)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_directory_appears_only_when_whole_so_a_retry_succeeds(
    site, tree, monkeypatch, is_killed
):
    def fail():
        raise VolumeError("the disk is full")

    mode = site.disk.stat().st_mode
    with monkeypatch.context() as patch:
        after_each_restore(patch, fail)
        if is_killed:
            patch.setattr(restore, "remove_leftover", lambda task, job: None)
        with pytest.raises(VolumeError, match="full"):
            site.run(tree, "job")
    assert [name[0] for name in os.listdir(site.out)] == ["."] * is_killed
    assert site.committed(tree, "job") is None
    assert (os.listdir(site.out), site.disk.stat().st_mode) == ([], mode)
    site.run(tree, "job")
    assert os.listdir(site.out) == ["new"]
    assert (site.out / "new/a.img").read_bytes() == CONTENT
    assert (site.out / "new").stat().st_mode == site.disk.parent.stat().st_mode


def test_a_directory_that_is_made_during_a_restore_is_left_alone(site, tree, monkeypatch):
    after_each_restore(monkeypatch, lambda: (site.out / "new/theirs").mkdir(parents=True))
    with pytest.raises(TargetExistsError, match="during the restore"):
        site.run(tree)
    assert sorted(each.name for each in site.out.rglob("*")) == ["new", "theirs"]


def test_the_hub_is_told_that_a_failed_overwrite_has_spoilt_its_target(site, repository):
    site.configure(DISKS + OUT + "overwrite = true\n")
    made = site.run(site.backup_task())
    (site.out / "old").write_bytes(CONTENT[::-1])
    damage_a_pack(site.folder / "repo")
    with pytest.raises(DamageError, match="partly restored"):
        site.run(Restore("main", made.snapshot, f"{site.out}/old", overwrite=True))


@pytest.mark.parametrize("kind", ["volume", "tree"])
def test_a_drill_reads_all_back_and_it_a_verify_and_a_copy_find_damage(site, repository, kind):
    site.create("second").close()
    second = '[repositories.second]\nlocation = "second"\nkey-file = "key"\n'
    site.configure(DISKS + '[[sources]]\nmatch = "disks"\n' + second)
    if kind == "volume":
        os.truncate(site.disk, 1 << 40)
    made = site.run(site.backup_task(site.disk if kind == "volume" else site.disk.parent))
    result = site.run(Drill("main", made.name))
    (member,) = repository.find(made.snapshot).members
    assert (result.proof.snapshot, result.proof.members[0].root) == (made.snapshot, member.root)
    assert min(result.bytes_downloaded, result.proof.bytes) >= 40_000
    assert site.run(Verify("main", read_data="100%")).snapshots == 1

    damage_a_pack(site.folder / "repo")
    for task in Drill("main", made.name), Verify("main", None, "100%"), Copy("main", "second"):
        with pytest.raises(JobError) as failure:
            site.run(task)
        assert (failure.value.damaged, failure.value.retryable) == (True, False)


def test_a_copy_that_is_repeated_copies_nothing_twice(site, repository):
    with site.create("second") as second:
        site.configure(DISKS + '[repositories.second]\nlocation = "second"\nkey-file = "key"\n')
        made = site.run(site.backup_task())
        assert [site.run(Copy("main", "second")).snapshots for _ in range(2)] == [1, 0]
        assert [each.original for each in second.snapshots()] == [made.snapshot]


def test_a_named_snapshot_that_gets_no_copy_fails_the_job(site, repository, monkeypatch):
    site.create("second").close()
    site.configure(DISKS + '[repositories.second]\nlocation = "second"\nkey-file = "key"\n')
    made, real = site.run(site.backup_task()), Repository.copy

    def pruned_meanwhile(*args, **options):
        done = real(*args, **options, dry_run=True)
        return replace(done, snapshots=(replace(done.snapshots[0], state="pruned"),))

    monkeypatch.setattr(Repository, "copy", pruned_meanwhile)
    with pytest.raises(JobError, match="has no copy in second"):
        site.run(Copy("main", "second", (made.snapshot,)))


def test_a_prune_keeps_to_exact_names_and_to_the_files_floors(site, repository):
    for name in "vm1", "vm1", "vm2", "vm2":
        site.disk.write_bytes(os.urandom(20_000))
        repository.backup(site.disk, name=name)
    task = Prune("main", Keep(last=1), names=("vm1", "vm[12]", "*", "new"), grace=0, max_unused=0)

    site.configure("", main='keep-within = "1d"\n')
    assert site.run(task).snapshots == 0
    site.configure("")
    result = site.run(task)
    assert (result.snapshots, result.bytes_freed) == (1, 0)
    assert "least-grace" in result.warnings[0]
    site.configure("", main='least-grace = "0"\n')
    assert site.run(task).bytes_freed >= 20_000
    assert [each.name for each in repository.snapshots()] == ["vm1", "vm2", "vm2"]


def test_the_hub_names_commands_and_a_failed_post_command_is_not_retried(site, repository):
    site.configure(
        '[[sources]]\ncommand = "cat frozen"\nname = "dump"\n'
        + OUT
        + '[commands]\nfreeze = "echo still > frozen"\nthaw = "exit 3"\n'
    )
    with pytest.raises(JobError, match="is saved, but the post-command") as failure:
        site.run(Backup("main", "command:dump", "site:dump", (), "freeze", "thaw"))
    assert not failure.value.retryable
    site.run(Restore("main", "site:dump", f"{site.out}/dump"))
    assert (site.out / "dump").read_text() == "still\n"


def test_a_stop_ends_a_backup_that_waits_for_its_limit(site, repository):
    site.disk.write_bytes(os.urandom(1 << 20))
    site.configure(DISKS, top='limit-read = "1KiB/s"\n')

    async def stopped_midway():
        running = Running()
        work = asyncio.create_task(site.engine.run(site.order(site.backup_task()), running))
        await until(lambda: running.progress)
        running.stop.set()
        await work

    with pytest.raises(CancelledError):
        asyncio.run(stopped_midway())
    assert repository.snapshots() == []
