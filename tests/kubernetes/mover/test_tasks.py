"""Each kind of order, carried out in this process against MinIO, with files for devices."""

import os

import pytest
from msgspec.structs import replace

from blockhaul import (
    Keep,
    NoRepositoryError,
    Observer,
    Password,
    Repository,
    UsageError,
    VolumeError,
    WrongSecretError,
)
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.access import open_repository
from blockhaul.kubernetes.mover.tasks import budget_for, carry_out
from tests.kubernetes.mover.rig import KIB, MIB, back_up, noise, source_volume
from tests.support.minio import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.slow


@pytest.fixture
def location(minio, mounts, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # a mover sets its own
    (mounts / "secret/AWS_ACCESS_KEY_ID").write_text(f"\ufeff{ACCESS_KEY}\r\n")
    (mounts / "secret/AWS_SECRET_ACCESS_KEY").write_text(f"{SECRET_KEY}\n")
    (mounts / "secret/key").write_text("k" * 64)
    return orders.Location(url=f"s3://{minio.make_bucket()}/prefix", endpoint=minio.endpoint)


@pytest.fixture
def run(location):
    def run(task):
        resources = orders.Resources(cpus=1, memory=256 * MIB)
        order = orders.Order(repository=location, resources=resources, task=task)
        return carry_out(order, "apps", Observer())

    run(orders.List(create=True))
    return run


@pytest.fixture
def device(tmp_path):
    (path := tmp_path / "device").write_bytes(noise(64 * KIB))
    return path


def target(path, member="disk", mode="Block"):
    return orders.TargetVolume(member=member, mode=mode, path=str(path))


def test_disks_and_trees_are_one_snapshot_that_is_restored_over_whatever_is_there(
    run, device, tmp_path
):
    (folder := tmp_path / "folder").mkdir()
    (folder / "kept").write_text("as it was")
    volumes = source_volume(device), source_volume(folder, member="data", mode="Filesystem")
    manifests = {"disk.pvc.json": '{"name": "é"}'}
    stored = run(back_up(*volumes, attachments=manifests | {"other": "x"})).snapshot
    assert [(each.name, each.kind) for each in stored.members] == [
        ("disk", "volume"),
        ("data", "tree"),
    ]
    assert run(orders.Describe(snapshot="apps/disk")) == orders.Described(
        snapshot=stored, attachments=manifests
    )

    device.write_bytes(noise(64 * KIB, seed=1))
    (folder / "kept").write_text("changed")
    (folder / "extra").write_text("later")
    targets = [target(device), target(folder, "data", "Filesystem")]
    assert run(orders.Restore(snapshot=stored.id, volumes=targets)).bytes_written == 64 * KIB + 9
    assert device.read_bytes() == noise(64 * KIB)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"kept": "as it was"}
    assert run(orders.Restore(snapshot=stored.id, volumes=targets)).bytes_written == 0


def test_one_wrong_target_stops_a_restore_before_any_is_written(run, device, tmp_path):
    stored = run(back_up(source_volume(device), source_volume(device, member="log"))).snapshot
    device.write_bytes(bytes(64 * KIB))
    (tmp_path / "small").write_bytes(bytes(KIB))
    for wrong, error, cause in [
        (target(device, "other"), UsageError, "does not hold other"),
        (target(tmp_path, "log", "Filesystem"), UsageError, "of its own volumeMode"),
        (target(tmp_path, "log"), UsageError, "not attached in Block mode"),
        (target(tmp_path / "small", "log"), UsageError, "restore to a larger one"),
        (target(tmp_path / "missing", "log"), VolumeError, "cannot open the PVC for log"),
    ]:
        with pytest.raises(error, match=cause):
            run(orders.Restore(snapshot=stored.id, volumes=[target(device), wrong]))
    assert device.read_bytes() == bytes(64 * KIB)


def as_listed(*snapshots):
    return [replace(each, tags=[each.backup]) for each in snapshots]


def test_a_backup_that_is_ordered_twice_is_stored_once(run, device):
    task = back_up(source_volume(device), tags=["backup=a", "schedule=s"])
    first, again = run(task), run(task)
    assert (again.snapshot, again.bytes_read) == (first.snapshot, 0)
    later = run(back_up(source_volume(device), tags=["backup=b", "schedule=s"]))
    assert run(orders.List()).snapshots == as_listed(first.snapshot, later.snapshot)
    assert run(orders.List(after="backup=a")).snapshots == as_listed(later.snapshot)


def test_forgetting_keeps_to_its_tag_and_spares_what_is_pinned(run, location, device):
    stored = []
    for number, schedule in enumerate("aaab"):
        device.write_bytes(noise(64 * KIB, number))
        tags = [f"backup={number}", f"schedule={schedule}"]
        stored.append(run(back_up(source_volume(device, handle=str(number)), tags=tags)).snapshot)
    with open_repository(location, Observer()) as repository:
        repository.pin(stored[0].id)

    last = Keep(last=1)
    for task, counts in [
        (orders.Forget(tag="schedule=a", keep=last, zone="Asia/Tokyo"), (1, 2)),
        (orders.Forget(tag="schedule=none", keep=last), (0, 0)),
        (orders.Forget(tag="schedule=a"), (1, 1)),
        (orders.Forget(tag="schedule=a"), (0, 1)),
    ]:
        result = run(task)
        assert (result.forgotten, result.kept) == counts
    for task, cause in [
        (orders.Forget(tag="schedule=b", keep=last, zone="Mars/Olympus"), "no time zone"),
    ]:
        with pytest.raises(UsageError, match=cause):
            run(task)
    assert run(orders.List()).snapshots == as_listed(stored[0], stored[3])
    assert run(orders.Prune()).bytes_freed == 0
    assert run(orders.Prune(grace=0)).bytes_freed >= 128 * KIB


def test_a_password_opens_what_the_command_line_made_and_no_other_credentials_count(
    location, mounts
):
    with pytest.raises(NoRepositoryError):
        open_repository(location, Observer())
    Repository.create(location.url, Password(" pass word")).close()
    (mounts / "secret/key").unlink()
    os.environ.update(AWS_SESSION_TOKEN="the node's", AWS_PROFILE="missing")
    (mounts / "secret/password").write_bytes(b"\xef\xbb\xbf\r\n pass word\r\n")
    open_repository(location, Observer()).close()
    (mounts / "secret/password").write_text("another")
    with pytest.raises(WrongSecretError):
        open_repository(location, Observer(), create=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", None, "missing, or has no AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", b"two\nlines", "not one line of ASCII"),
        ("AWS_SECRET_ACCESS_KEY", "key".encode("utf-16"), "cannot be read as UTF-8"),
        ("key", None, "either `password` or `key`"),
        ("password", b"too", "either `password` or `key`"),
    ],
)
def test_a_wrong_secret_is_named(location, mounts, name, content, cause):
    path = mounts / "secret" / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UsageError, match=cause):
        open_repository(location, Observer(), create=True)


@pytest.mark.parametrize(("password", "cause"), [("typo \n", "cannot be seen"), ("\n", "is empty")])
def test_no_repository_is_made_with_a_password_that_nobody_could_type(
    location, mounts, password, cause
):
    (mounts / "secret/key").unlink()
    (mounts / "secret/password").write_text(password)
    with pytest.raises(UsageError, match=cause):
        open_repository(location, Observer(), create=True)


def test_a_repository_on_the_pod_s_own_disk_is_refused(tmp_path):
    with pytest.raises(UsageError, match="does not last"):
        open_repository(orders.Location(url=str(tmp_path)), Observer(), create=True)


def test_the_engine_s_budget_fits_within_the_container_s_limits():
    budget = budget_for(orders.Resources(cpus=0.5, memory=1024 * MIB, upload=MIB, download=2 * MIB))
    assert (budget.cpus, budget.total) == (0.5, 704 * MIB)
    assert (budget.limits.upload, budget.limits.download) == (MIB, 2 * MIB)
    assert budget_for(orders.Resources(cpus=5000, memory=192 * MIB)).total == 128 * MIB
    with pytest.raises(UsageError, match="192Mi of memory at least"):
        budget_for(orders.Resources(cpus=1, memory=191 * MIB))
