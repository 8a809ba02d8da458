"""Each kind of job, on the real engine and a repository in a directory."""

import asyncio
import os

import pytest

from blockhaul import CancelledError, VolumeError
from blockhaul.fleet.protocol import Backup, Copy, Drill, Keep, Prune, Restore, Verify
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
    assert snapshot.tags == ("nightly", "job:mine")
    site.run(task)
    site.disk.unlink()
    assert site.committed(task, "mine").snapshot == snapshot.id
    assert site.committed(task, "other") is None


def test_a_repeated_restore_knows_its_own_work_from_another_file(site, repository):
    task = Restore("main", site.run(site.backup_task()).snapshot, f"{site.out}/new")
    assert site.committed(task, "job") is None
    assert site.run(task).bytes_written == 40_000
    assert (site.out / "new").read_bytes() == CONTENT
    assert site.committed(task, "job").snapshot == task.snapshot
    (site.out / "new").write_bytes(CONTENT[::-1])
    assert site.committed(task, "job") is None
    with pytest.raises(VolumeError, match="exists"):
        site.run(task)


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


def test_a_prune_keeps_to_exact_names_and_to_the_files_floors(site, repository):
    for name in "vm1", "vm1", "vm2", "vm2":
        site.disk.write_bytes(os.urandom(20_000))
        repository.backup(site.disk, name=name)
    task = Prune("main", Keep(last=1), names=("vm1", "vm[12]", "*"), grace=0, max_unused=0)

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
