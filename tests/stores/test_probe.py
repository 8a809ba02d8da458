import pytest

from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Page
from blockhaul.stores.directory import DirectoryStore
from blockhaul.stores.probe import probe
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from tests.support.stores import FaultyStore


class KeepsFraming(DirectoryStore):
    def put(self, name, data, *, if_absent=False):
        super().put(name, b"40\r\n" + data + b"\r\n0\r\n", if_absent=if_absent)


class IgnoresRanges(DirectoryStore):
    def get_into(self, name, offset, buffer):
        return super().get_into(name, 0, buffer)


class ListsNothing(DirectoryStore):
    def list_page(self, prefix, token):
        return Page([], None)


class IgnoresConditions(DirectoryStore):
    def put(self, name, data, *, if_absent=False):
        super().put(name, data)


class DeniesDeletes(DirectoryStore):
    def delete(self, name):
        raise StoreError("denied")


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(KeepsFraming, "as it was written"), (IgnoresRanges, "range"), (ListsNothing, "did not list")],
)
def test_an_unfit_store_is_refused_and_left_clean(tmp_path, kind, fault):
    with pytest.raises(StoreError, match=fault):
        probe(kind(tmp_path))
    assert list(DirectoryStore(tmp_path).list("")) == []


def test_a_store_that_ignores_put_if_absent_is_found_out(tmp_path):
    assert probe(IgnoresConditions(tmp_path)) is False


def test_a_store_need_not_allow_deletes(tmp_path):
    assert probe(DeniesDeletes(tmp_path)) is True


def test_a_lost_reply_to_the_first_put_does_not_fail_the_probe(tmp_path):
    def lose(name):
        raise TransientStoreError("the reply was lost")

    store = FaultyStore(DirectoryStore(tmp_path))
    store.once("after", "put", "probes/", lose)
    assert probe(RetryingStore(store, Job(), RetryPolicy(), reached=True)) is True
    assert len(store.requests("put")) == 3
