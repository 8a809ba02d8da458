"""What every store promises."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul.runtime.buffers import MIB, allocate
from blockhaul.runtime.errors import DamageError, ObjectExistsError, ObjectMissingError
from blockhaul.stores import base
from blockhaul.stores.directory import DirectoryStore
from blockhaul.stores.probe import probe, store_time
from blockhaul.stores.s3.store import S3Store
from tests.support.stores import MemoryStore


@pytest.fixture(
    params=["directory", "s3", pytest.param("versioned", marks=pytest.mark.slow), "memory"]
)
def store(request, tmp_path):
    if request.param in ("s3", "versioned"):
        location = request.getfixturevalue("s3_location")
        if request.param == "versioned":
            bucket, on = location.split("/")[2], b"<Status>Enabled</Status>"
            body = b"<VersioningConfiguration>%s</VersioningConfiguration>" % on
            assert (
                request.getfixturevalue("minio").request("PUT", f"/{bucket}?versioning", body)[0]
                == 200
            )
        store = S3Store(location, timeout=30)
    else:
        store = MemoryStore() if request.param == "memory" else DirectoryStore(tmp_path / "store")
    with contextlib.closing(store):
        yield store


def names(objects):
    return [found.name for found in objects]


def test_objects_of_any_size_come_back_as_written(store):
    for size in (0, 1, 5, 4096, MIB + 1):
        data = os.urandom(size)
        store.put(f"data/{size}", data)
        assert store.get(f"data/{size}") == data


def test_a_put_takes_any_buffer_and_keeps_no_hold_on_it(store):
    data = os.urandom(100_000)
    aligned = allocate(MIB)
    aligned[: len(data)] = data
    for buffer in (bytearray(data), memoryview(bytearray(b"x" + data))[1:], aligned[: len(data)]):
        store.put("object", buffer)
        buffer[:4] = b"over"
        assert store.get("object") == data


def test_a_put_replaces_an_object(store):
    store.put("object", b"the longer one")
    store.put("object", b"short")
    assert store.get("object") == b"short"


def test_put_if_absent_leaves_an_object_alone(store):
    store.put("object", b"first", if_absent=True)
    with pytest.raises(ObjectExistsError):
        store.put("object", bytes(2 * MIB), if_absent=True)
    assert store.get("object") == b"first"


def test_of_eight_racing_puts_if_absent_one_wins(store):
    start = threading.Barrier(8)

    def race(runner):
        start.wait()
        with contextlib.suppress(ObjectExistsError):
            store.put("leases/one", runner, if_absent=True)
            return runner

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(race, [bytes([n]) * 1000 for n in range(8)])))
    assert winners == [store.get("leases/one")]


def test_a_range_is_short_only_where_the_object_ends(store):
    data = os.urandom(100)
    store.put("object", data)
    for offset, length in [
        (0, 100),
        (0, 1),
        (7, 20),
        (99, 1),
        (90, 20),
        (100, 5),
        (999, 5),
        (3, 0),
    ]:
        buffer = bytearray(length)
        count = store.get_into("object", offset, memoryview(buffer))
        assert buffer[:count] == data[offset : offset + length]


def test_an_empty_object_has_no_range(store):
    store.put("empty", b"")
    assert store.get_into("empty", 0, memoryview(bytearray(8))) == 0


@pytest.mark.parametrize("name", ["absent", "data/absent", "nowhere/absent", "data/object/below"])
def test_reading_what_is_not_there_says_so(store, name):
    store.put("data/object", b"x")
    with pytest.raises(ObjectMissingError):
        store.get(name)
    with pytest.raises(ObjectMissingError):
        store.get_into(name, 0, memoryview(bytearray(1)))


def test_an_oversized_object_is_refused(store, monkeypatch):
    monkeypatch.setattr(base, "MAX_GET_SIZE", 10)
    store.put("fits", bytes(10))
    store.put("large", bytes(11))
    assert store.get("fits") == bytes(10)
    with pytest.raises(DamageError):
        store.get("large")


def test_a_listing_takes_any_prefix_and_can_be_had_sorted(store):
    every = ["a-b", "a.b", "a/b/c", "a/ba", "a/c", "a0", "b"]
    for name in reversed(every):
        store.put(name, b"")
    for prefix in ("", "a", "a/", "a/b", "a/b/", "a/c", "b/", "c", "c/d/"):
        expected = [name for name in every if name.startswith(prefix)]
        assert names(store.list_sorted(prefix)) == expected
        assert sorted(names(store.list(prefix))) == expected


def test_a_listing_gives_size_and_time(store):
    assert names(store.list("")) == []
    store.put("object", bytes(123))
    [found] = store.list("")
    assert (found.name, found.size) == ("object", 123)
    assert found.time == pytest.approx(time.time(), abs=600)


def test_names_may_hold_what_urls_and_xml_reserve(store):
    name = "odd/a b+c%20d&e=f?g#h<i>~j"
    store.put(name, b"x")
    assert store.get(name) == b"x"
    assert names(store.list(name[:-1])) == [name]


def test_a_deleted_object_is_gone_and_may_be_deleted_again(store):
    store.put("data/object", b"x")
    store.put("data/other", b"x")
    for name in ("data/object", "data/object", "nowhere/object"):
        store.delete(name)
    assert names(store.list("")) == ["data/other"]
    store.put("data/object", b"y", if_absent=True)


def test_threads_get_their_own_objects_back(store):
    def round_trip(number):
        data, buffer = os.urandom(50_000), bytearray(1000)
        store.put(f"data/{number}", data)
        store.get_into(f"data/{number}", number, memoryview(buffer))
        return store.get(f"data/{number}") == data and buffer == data[number : number + 1000]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(24)))


def test_the_probe_passes_and_leaves_nothing(store):
    assert probe(store) is True
    assert names(store.list("")) == []


def test_the_store_tells_its_time_and_keeps_nothing_of_the_question(store):
    before = store_time(store)
    store.put("object", b"x")
    [found] = store.list("")
    assert before <= found.time <= store_time(store)
    assert store.now() == pytest.approx(found.time, abs=600)


def test_a_delete_brings_no_earlier_content_back(store):
    for content in (b"first", b"second"):
        store.put("data/a.1", content)
    store.put("data/a.10", b"other")
    store.delete("data/a.1")
    assert names(store.list("")) == ["data/a.10"]
    if store.is_versioned():
        assert names(store.histories("")) == ["data/a.10"]


def test_a_plain_object_needs_no_thawing_and_has_no_lock(store):
    store.put("object", b"x")
    assert store.is_thawed("object")
    assert store.thaw("object", 1, "bulk")
    assert store.retention("object") is None
