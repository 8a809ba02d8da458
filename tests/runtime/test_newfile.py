import errno
import os

import pytest

from blockhaul.runtime.newfile import NewFile


@pytest.fixture(autouse=True, params=["unnamed files", "no O_TMPFILE", "no hard links either"])
def filesystem(request, monkeypatch):
    real_open = os.open

    def open_named(path, flags, *args, **kwargs):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real_open(path, flags, *args, **kwargs)

    def no_link(*args, **kwargs):
        raise OSError(errno.EPERM, "not permitted")

    if request.param != "unnamed files":
        monkeypatch.setattr(os, "open", open_named)
    if request.param == "no hard links either":
        monkeypatch.setattr(os, "link", no_link)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("replace", [False, True])
def test_a_file_gets_its_name_when_published_and_nothing_else_is_left(tmp_path, replace):
    with NewFile(tmp_path / "a", 0o600) as new:
        new.file.write(b"new", 0)
        assert not (tmp_path / "a").exists()
        new.publish(replace=replace)
    assert contents(tmp_path) == {"a": b"new"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_an_unpublished_file_leaves_no_name_and_no_descriptor(tmp_path):
    descriptors = set(os.listdir("/proc/self/fd"))
    with NewFile(tmp_path / "a", 0o600) as new:
        new.file.write(b"new", 0)
    assert contents(tmp_path) == {}
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def test_a_taken_name_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with NewFile(tmp_path / "a", 0o600) as new, pytest.raises(FileExistsError):
        new.publish(replace=False)
    assert contents(tmp_path) == {"a": b"old"}
    with NewFile(tmp_path / "a", 0o600) as new:
        new.file.write(b"new", 0)
        new.publish(replace=True)
    assert contents(tmp_path) == {"a": b"new"}


def test_content_is_synced_before_it_has_a_name_and_the_directory_after(tmp_path, monkeypatch):
    synced = []
    path = tmp_path / "a"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with NewFile(path, 0o600) as new:
        new.publish(replace=False)
    assert synced[0] == (path.stat().st_ino, False)
    assert synced[-1] == (tmp_path.stat().st_ino, True)
