"""Each kind of member reaches each kind of stream in the same way."""

import io
import os
import threading

import pytest

from blockhaul import Cancellation, CancelledError, Observer, StreamSource
from tests.support.volumes import SparseVolume

CONTENT = bytes(range(256)) * 1024


@pytest.fixture(params=["volume", "stream", "tree"])
def snapshot(request, rig, tree):
    if request.param == "volume":
        return rig.backup(SparseVolume.numbered(8)).snapshot
    (tree / "file").write_bytes(CONTENT)
    source = tree if request.param == "tree" else StreamSource(io.BytesIO(CONTENT))
    return rig.repo.backup(source).snapshot


@pytest.fixture
def expected(rig, snapshot):
    rig.repo.restore(snapshot, whole := io.BytesIO())
    assert len(whole.getvalue()) > 1 << 16  # more than a pipe holds
    return whole.getvalue()


def test_a_writer_that_returns_nothing_gets_each_byte_once(rig, snapshot, expected):
    found = bytearray()

    class Sink:
        def write(self, data):
            found.extend(data)
            assert len(found) <= len(expected)

        def flush(self):
            pass

    rig.repo.restore(snapshot, Sink())
    assert found == expected


def test_a_file_given_as_a_stream_is_synced_when_it_is_whole(
    rig, snapshot, expected, out, monkeypatch
):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    with out.open("wb") as file:
        rig.repo.restore(snapshot, file)
    assert synced == [len(expected)]


def test_a_pipe_that_does_not_block_gets_all_of_it(rig, snapshot, expected):
    near, far = os.pipe()
    os.set_blocking(far, False)
    found = []
    with open(near, "rb") as reader:
        thread = threading.Thread(target=lambda: found.append(reader.read()))
        thread.start()
        with open(far, "wb", buffering=0) as writer:
            rig.repo.restore(snapshot, writer)
        thread.join()
    assert found == [expected]


def test_a_wait_for_a_full_pipe_can_be_cancelled(rig, snapshot):
    observer = Observer()
    observer.cancellation = Cancellation()

    class Full(io.RawIOBase):
        def write(self, data):
            observer.cancellation.cancel()

    with pytest.raises(CancelledError):
        rig.repo.restore(snapshot, Full(), observer=observer)
