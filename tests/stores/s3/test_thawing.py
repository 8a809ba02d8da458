"""The replies to RestoreObject that AWS documents, and that moto does not give."""

import time
from email.utils import formatdate

import pytest

from blockhaul.runtime.errors import StoreError, TransientStoreError
from tests.support.s3_proxy import Reply, s3_error

GLACIER = {"x-amz-storage-class": "GLACIER"}
TIERING = {"x-amz-storage-class": "INTELLIGENT_TIERING"}


def thawed_for(days):
    expiry = formatdate(time.time() + days * 86400, usegmt=True)
    return GLACIER | {"x-amz-restore": f'ongoing-request="false", expiry-date="{expiry}"'}


def answer(proxy, head, post):
    """Returns the list that the bodies of the requests to thaw are added to."""
    bodies = []

    def hook(request):
        if request.method == "HEAD":
            return Reply(200, head)
        bodies.append(request.body.decode())
        return post

    proxy.hook = hook
    return bodies


def test_an_object_is_asked_for_only_if_that_is_needed(store, proxy):
    for head, post, readable in [
        (GLACIER, Reply(202), False),
        (GLACIER, s3_error(409, "RestoreAlreadyInProgress"), False),
        (GLACIER | {"x-amz-restore": 'ongoing-request="true"'}, None, False),
        (thawed_for(1), Reply(200), True),
        (thawed_for(9), None, True),
        ({"x-amz-storage-class": "GLACIER_IR"}, None, True),
        (TIERING, None, True),
    ]:
        bodies = answer(proxy, head, post)
        assert store.is_thawed("a") is store.thaw("a", 3, "bulk") is readable, head
        asked = ["<Days>3</Days>" in body and "<Tier>Bulk</Tier>" in body for body in bodies]
        assert asked == [True] * bool(post), head


def test_intelligent_tiering_is_thawed_with_no_days(store, proxy):
    bodies = answer(proxy, TIERING | {"x-amz-archive-status": "ARCHIVE_ACCESS"}, Reply(202))
    assert not store.thaw("a", 3, "standard")
    assert ["Days" in body for body in bodies] == [False]


def test_no_expedited_capacity_is_said_at_once(store, proxy):
    answer(proxy, GLACIER, s3_error(503, "GlacierExpeditedRetrievalNotAvailable"))
    with pytest.raises(StoreError, match="--thaw-tier standard") as caught:
        store.thaw("a", 1, "expedited")
    assert not isinstance(caught.value, TransientStoreError)
