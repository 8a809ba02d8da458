import errno
import os
import stat

import pytest

from blockhaul.runtime.errors import (
    DeniedError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    TransientStoreError,
)
from blockhaul.runtime.newfile import TEMPORARY_PREFIX, NewFile
from blockhaul.stores.directory import DirectoryStore


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["local", "without O_TMPFILE", "without O_TMPFILE or hard links"])
def store(request, tmp_path, monkeypatch):
    """As on ext4, on NFS and on SMB."""
    real_open = os.open

    def open_without_tmpfile(path, flags, *args, **kwargs):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            failing(errno.EOPNOTSUPP)()
        return real_open(path, flags, *args, **kwargs)

    if "O_TMPFILE" in request.param:
        monkeypatch.setattr(os, "open", open_without_tmpfile)
    if "hard links" in request.param:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    return DirectoryStore(tmp_path / "store")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_puts_leave_the_objects_and_nothing_else(store, tmp_path):
    store.put("data/a", b"old")
    store.put("data/a", b"new")
    store.put("data/b", b"first", if_absent=True)
    with pytest.raises(ObjectExistsError):
        store.put("data/b", b"second", if_absent=True)
    assert files(tmp_path) == {"a": b"new", "b": b"first"}


@pytest.mark.parametrize("call", ["pwrite", "fsync"])  # NFS reports a full disk late
def test_a_full_disk_is_explained_and_changes_nothing(store, tmp_path, monkeypatch, call):
    store.put("data/a", b"old")
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    for name in ("data/a", "data/b"):
        with pytest.raises(StoreError, match=r"No space left.*free some space") as caught:
            store.put(name, b"new")
        assert not isinstance(caught.value, TransientStoreError)
    assert files(tmp_path) == {"a": b"old"}


def test_an_interrupted_put_leaves_nothing(store, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "pwrite", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.put("data/a", b"x")
    assert files(tmp_path) == {}


@pytest.mark.parametrize("if_absent", [False, True])
def test_data_is_synced_before_its_name_appears_and_the_name_after(
    store, tmp_path, monkeypatch, if_absent
):
    path, synced = tmp_path / "store/data/a", []

    def record(fd):
        status = os.fstat(fd)
        directory = stat.S_ISDIR(status.st_mode)
        what = os.readlink(f"/proc/self/fd/{fd}") if directory else f"{status.st_size} bytes"
        synced.append((what, path.exists()))

    monkeypatch.setattr(os, "fsync", record)
    store.put("data/a", b"12345", if_absent=if_absent)
    assert ("5 bytes", False) in synced
    assert synced[-1] == (str(path.parent), True)
    assert {str(tmp_path), str(tmp_path / "store")} <= {what for what, _ in synced}


def test_short_writes_are_continued(store, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: real(fd, data[:3], offset))
    store.put("a", b"0123456789")
    assert store.get("a") == b"0123456789"


def test_a_listing_passes_over_what_is_not_an_object(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in ("a", TEMPORARY_PREFIX + "1234", ".nfs0001", "lost+found/#12"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    assert [found.name for found in DirectoryStore(tmp_path).list("")] == ["a"]


def test_reading_creates_no_directory(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    assert list(store.list("")) == []
    with pytest.raises(ObjectMissingError):
        store.get("config")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("code", "kind"),
    [(errno.EACCES, DeniedError), (errno.EIO, StoreError), (errno.ESTALE, TransientStoreError)],
)
def test_being_unable_to_look_is_not_taken_for_absence(tmp_path, monkeypatch, code, kind):
    store = DirectoryStore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(code))
        patch.setattr(os, "scandir", failing(code))
        for look in (lambda: store.get("a"), lambda: list(store.list(""))):
            with pytest.raises(StoreError, match=os.strerror(code)) as caught:
                look()
            assert type(caught.value) is kind


def test_a_file_in_place_of_the_directory_is_a_store_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="file is not a directory; a repository needs") as caught:
        DirectoryStore(tmp_path / "file").put("config", b"x", if_absent=True)
    assert not isinstance(caught.value, ObjectExistsError)


def test_an_emptied_directory_goes_and_a_put_that_meets_that_makes_it_again(tmp_path, monkeypatch):
    store, other = DirectoryStore(tmp_path), DirectoryStore(tmp_path)
    store.put("marks/a/1", b"one")
    publish = NewFile.publish

    def after_a_delete(new, **options):
        monkeypatch.undo()
        other.delete("marks/a/1")
        publish(new, **options)

    monkeypatch.setattr(NewFile, "publish", after_a_delete)
    store.put("marks/a/2", b"two", if_absent=True)
    assert [found.name for found in store.list("")] == ["marks/a/2"]
    store.delete("marks/a/2")
    assert list((tmp_path / "marks").iterdir()) == []
