"""The child and the driver's end of it. These need no Cinder."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from blockhaul import BlockhaulError, CancelledError, Extent, KeyFile, Repository, UsageError
from blockhaul.cinder.budget import shared_budget
from blockhaul.cinder.child.repositories import Repositories
from blockhaul.cinder.child.sources import coarsened
from blockhaul.cinder.command import main
from blockhaul.cinder.engine import Engine
from blockhaul.cinder.messages import BackUp, Check, Describe, Discard, Place, Restore, Settings
from tests.support.cinder_api import wait_for
from tests.support.devices import loop_device
from tests.support.volumes import noise

pytestmark = pytest.mark.xdist_group("cinder-child")

MIB = 1 << 20
CONTENT = noise(MIB) + bytes(MIB) + noise(4096, 1)


def settings_in(folder, **changes):
    given = Settings(
        location=str(folder / "store"),
        key_file=str(folder / "key"),
        may_generate_key=True,
        notes=str(folder / "notes"),
        cpus=2,
        memory=256 * MIB,
        jobs=1,
        retry_for=0,
    )
    return replace(given, **changes)


@contextlib.contextmanager
def started(settings):
    engine = Engine(lambda: settings)
    try:
        engine.run(Check(may_create=True))
        yield engine
    finally:
        engine.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("child")
    (folder / "volume").write_bytes(CONTENT)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with started(settings_in(folder)) as engine:
        yield engine


def back_up(engine, path, name, repository="shared", watch=lambda _: True, **fields):
    place = Place(repository, name)
    with open(path, "rb") as file:
        done = engine.run(BackUp(place=place, volume_id="v", **fields), file.fileno(), watch)
    return replace(place, snapshot=done.snapshot)


def restore(engine, place, path, *, extra_size=0, least_size=0):
    order = Restore(place=place, is_blank=False, extra_size=extra_size, least_size=least_size)
    with open(path, "wb") as file:  # as Cinder opens it
        engine.run(order, file.fileno())


def test_a_file_and_its_metadata_come_back_though_the_parent_is_gone(engine, folder, tmp_path):
    place = back_up(engine, folder / "volume", "a", parent="deleted", metadata='{"name": "ü"}')
    assert engine.run(Describe(place)).metadata == '{"name": "ü"}'
    restore(engine, place, tmp_path / "out", extra_size=MIB)
    assert (tmp_path / "out").read_bytes() == CONTENT + bytes(MIB)
    restore(engine, place, tmp_path / "out", least_size=4 * MIB)
    assert (tmp_path / "out").read_bytes() == CONTENT.ljust(4 * MIB, b"\0")


def test_a_used_device_is_zero_wherever_the_backup_has_nothing(engine, folder, tmp_path):
    place = back_up(engine, folder / "volume", "b")
    (tmp_path / "disk").write_bytes(b"\xff" * 4 * MIB)
    with loop_device(tmp_path / "disk") as device:
        restore(engine, place, device)
        again = back_up(engine, device, "of the device")
    restore(engine, again, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == CONTENT.ljust(4 * MIB, b"\0")


def test_a_device_that_is_too_small_is_not_touched(engine, folder, tmp_path):
    place = back_up(engine, folder / "volume", "c")
    (tmp_path / "disk").write_bytes(b"\xff" * MIB)
    with loop_device(tmp_path / "disk") as device, pytest.raises(BlockhaulError, match="larger"):
        restore(engine, place, device)
    assert (tmp_path / "disk").read_bytes() == b"\xff" * MIB


def test_damage_fails_a_restore_and_does_not_stop_a_delete(engine, folder, tmp_path):
    place = back_up(engine, folder / "volume", "d", "projects/damaged")
    repository = folder / "store/projects/damaged"
    for area in ("data", "snapshots"):
        for path in (it for it in (repository / area).rglob("*") if it.is_file()):
            path.write_bytes(noise(path.stat().st_size))
        with pytest.raises(BlockhaulError):
            restore(engine, place, tmp_path / "out")
    assert engine.run(Discard(place)).summary == "forgot 1 snapshot"
    assert engine.run(Discard(place)).summary == "forgot 0 snapshots"


def test_a_delete_gives_up_a_lost_snapshot_which_would_stop_every_prune(engine, folder):
    lost, other = (back_up(engine, folder / "volume", name, "projects/lost") for name in "ab")
    with Repository.open(folder / "store/projects/lost", KeyFile(folder / "key")) as repository:
        repository.forget(other.snapshot)
        repository.prune(grace=0)
        next(folder.glob(f"store/projects/lost/snapshots/**/*{lost.snapshot}*")).unlink()
        with pytest.raises(BlockhaulError, match="is lost"):
            repository.prune(grace=0)
    assert engine.run(Discard(lost)).summary == "forgot 1 snapshot"


def test_a_delete_forgets_nothing_of_another_backup_or_migration(engine, folder):
    winner, loser = (back_up(engine, folder / "volume", "moved twice") for _ in range(2))
    assert engine.run(Discard(loser, spare_others=True)).summary == "forgot 1 snapshot"
    assert engine.run(Discard(replace(winner, name="altered"))).summary == "forgot 0 snapshots"
    assert engine.run(Describe(winner)).snapshot == winner.snapshot


def test_a_store_that_is_not_mounted_is_neither_written_nor_taken_for_empty(engine, folder):
    place = back_up(engine, folder / "volume", "e")
    (folder / "store").rename(folder / "away")
    try:
        for attempt in (
            lambda: back_up(engine, folder / "volume", "f"),
            lambda: engine.run(Discard(place)),
            lambda: engine.run(Check(may_create=False)),
        ):
            with pytest.raises(BlockhaulError, match="mount the share"):
                attempt()
        assert not (folder / "store").exists()
    finally:
        (folder / "away").rename(folder / "store")


@pytest.mark.parametrize(("key", "advice"), [(None, "copy it from another"), ("x" * 64, "every")])
def test_a_second_host_does_not_start_with_a_key_of_its_own(engine, folder, tmp_path, key, advice):
    if key:
        (tmp_path / "key").write_text(key)
    second = Repositories(settings_in(tmp_path, location=str(folder / "store")))
    with pytest.raises(BlockhaulError, match=advice):
        second.check(None, may_create=True)
    assert (tmp_path / "key").exists() == bool(key)


@pytest.mark.slow
def test_a_job_is_cancelled_while_it_runs_or_waits_for_a_seat(folder, tmp_path):
    is_running, may_run = [], [True]

    def watch(progress):
        is_running.append(progress)
        return bool(may_run)

    slow = settings_in(tmp_path, limits={"read": 1024})
    with started(slow) as engine, ThreadPoolExecutor() as threads:
        first = threads.submit(back_up, engine, folder / "volume", "first", watch=watch)
        wait_for("the first backup", lambda: any(is_running))
        with pytest.raises(CancelledError):
            back_up(engine, folder / "volume", "second", watch=lambda _: False)
        assert not first.done()
        may_run.clear()
        assert isinstance(first.exception(), CancelledError)
    with Repository.open(tmp_path / "store/shared", KeyFile(tmp_path / "key")) as repository:
        assert not repository.snapshots()
        assert not repository.prune().waiting_for


@pytest.mark.slow
def test_a_prune_that_is_due_outlasts_the_child(folder, tmp_path):
    settings, data = settings_in(tmp_path, password="secret"), tmp_path / "store/shared/data"
    with started(settings) as engine:
        place = back_up(engine, folder / "volume", "a")
        (blocker := tmp_path / "store/shared/prunes").touch()  # no prune can be recorded
        engine.run(Discard(place))
    assert any(path.is_file() for path in data.rglob("*"))
    blocker.unlink()
    with started(settings):
        wait_for("the prune", lambda: not os.listdir(tmp_path / "notes"))
    assert not any(path.is_file() for path in data.rglob("*"))


def test_jobs_share_the_memory_and_one_alone_has_all_the_cores(tmp_path):
    budget = shared_budget(settings_in(tmp_path, memory=2048 * MIB, jobs=10))
    assert (budget.workers, budget.limits.cpus, budget.child_processes) == (2, 2, 0)
    assert 10 * budget.pack_buffers * budget.pack_size < 1536 * MIB
    for jobs in range(1, 257):  # the least that is accepted must do
        assert shared_budget(settings_in(tmp_path, memory=(96 + 72 * jobs) * MIB, jobs=jobs))
    with pytest.raises(UsageError, match="raise memory, or lower jobs"):
        shared_budget(settings_in(tmp_path, memory=512 * MIB, jobs=10))


def test_settings_show_no_secret(tmp_path):
    settings = settings_in(tmp_path, password="hunter2", environment={"KEY": "hunter2"})
    assert "hunter2" not in f"{settings} {settings!r}"


@pytest.mark.parametrize("seed", range(20))
def test_a_coarsened_drift_is_short_and_covers_every_change(seed):
    chance, size = random.Random(seed), 1 << 20
    extents = [Extent(chance.randrange(size + 999), chance.randrange(9999)) for _ in range(50)]
    found = coarsened(extents, size, most := chance.randint(1, 60))
    assert len(found) <= most
    assert found[-1].end <= size
    for each in (it for it in extents if it.length and it.offset < size):
        assert any(it.offset <= each.offset and min(each.end, size) <= it.end for it in found)


def test_the_command_says_what_to_install_without_cinder(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["migrate"]) == 2
    assert "install blockhaul[cinder]" in capsys.readouterr().err
