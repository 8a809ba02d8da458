"""A tenant stays within its prefix and its role."""

import os
from urllib.parse import quote

import pytest

from blockhaul import Repository, StoreError
from tests.support.gateway import ADMIN
from tests.support.rig import NO_RETRIES, new_secret, own_budget
from tests.support.volumes import noise

pytestmark = pytest.mark.xdist_group("gateway")

ID, PACK = "ab" * 16, "cd" * 32
ESCAPES = [
    "bob/x",
    "alice2/x",
    "alice",
    "Alice/x",
    "/bob/x",
    "alice/../bob/x",
    "alice/%2e%2e/bob/x",
    "alice%2F..%2Fbob%2Fx",
    "alice/a/../../bob/x",
    "alice/./../bob/x",
    "alice//../bob/x",
    "alice/..%5Cbob%5Cx",
    "alice/..%20/bob/x",
    "alice/%c0%ae%c0%ae/bob/x",
    "alice/%00/../../bob/x",
    "alice/../../outside",
    "../backups/bob/x",
    "alice/.blockhaul-partial-0",
    "alice/" + "a" * 256,
    "alice/" + "a/" * 40 + "a",
]


def test_no_spelling_of_a_key_leaves_its_prefix(either_store):
    gateway = either_store
    for name in ("bob/x", "alice2/x"):
        gateway.request("PUT", f"/backups/{name}", b"private")
    before = gateway.request("GET", "/backups?list-type=2").body
    for spelling in ESCAPES:
        for method in ("GET", "HEAD", "PUT", "DELETE"):
            reply = gateway.request(method, f"/backups/{spelling}", b"", tenant="alice")
            assert reply.status in (400, 403), (method, spelling)
            assert reply.outcome != "SignatureDoesNotMatch"
    assert gateway.request("GET", "/backups?list-type=2").body == before
    assert not (gateway.folder / "outside").exists()


def test_no_listing_leaves_its_prefix(either_store):
    def listed(**query):
        text = "&".join(f"{k.replace('_', '-')}={quote(v, '')}" for k, v in query.items())
        return either_store.request("GET", f"/backups?{text}", tenant="alice")

    for name in ("aaa/x", "bob/x"):
        either_store.request("PUT", f"/backups/{name}", b"")
    for prefix in ("", "a", "alice", "bob/", "/alice/"):
        assert listed(prefix=prefix).outcome == "AccessDenied"
    for prefix in ("alice/../", "alice/../bob/", "alice/..", "alice//", "alice/./"):
        reply = listed(prefix=prefix)
        assert (reply.status, b"<Key>" in reply.body) == (200, False)
    for start in ({"marker": "a"}, {"marker": "alice/zz"}, {"continuation_token": "Ym9i"}):
        assert b"/x</Key>" not in listed(prefix="alice/", **start).body


def test_an_escape_that_is_encoded_twice_is_only_a_name(gateway, key):
    assert gateway.request("PUT", f"/backups/{key}/%252e%252e", b"", tenant="alice").status == 200
    assert os.listdir(gateway.store / key) == ["%2e%2e"]


def test_a_reader_changes_nothing(gateway, key):
    target = f"/backups/{key}"
    gateway.request("PUT", target, b"x")
    assert gateway.request("GET", target, tenant="alice-reads").body == b"x"
    for method, other in (("PUT", target + "2"), ("PUT", target), ("DELETE", target)):
        assert gateway.request(method, other, b"", tenant="alice-reads").outcome == "AccessDenied"


@pytest.mark.parametrize(
    "name",
    [
        f"marks/{ID}/1",
        "prunes/9999999998/verdict",
        "config",
        "keys/0123456789abcdef",
        "keys/0123456789abcdef.removed",
        "locks/999999999999",
        f"data/cd/{PACK}.1",
        f"data/cd/{PACK}.00",
        f"data/00/{PACK}.0",
        f"data/CD/{PACK.upper()}.0",
        f"marks/{ID}/1/data/cd/{PACK}.0",
        f"data/cd/{PACK}.0/x",
        "snapshots",
        "anything",
    ],
)
def test_append_only_cannot_put_what_steers_a_prune_or_stands_in_its_way(gateway, name):
    reply = gateway.request("PUT", f"/backups/site/{name}", b"x", tenant="agent")
    assert reply.outcome == "AccessDenied"


def test_append_only_cannot_overwrite_or_delete(either_store):
    target = f"/backups/site/probes/{os.urandom(8).hex()}"

    def outcome(method, body=None, headers=None):
        return either_store.request(method, target, body, headers, "agent").outcome

    assert outcome("PUT", b"first") == 200
    assert outcome("PUT", b"second") == outcome("DELETE") == "AccessDenied"
    assert outcome("PUT", b"second", {"if-none-match": "*"}) == "PreconditionFailed"
    assert either_store.request("GET", target).body == b"first"


@pytest.mark.slow
def test_each_role_does_its_work_and_no_more(either_store, monkeypatch, tmp_path):
    secret, disk, options = new_secret(), tmp_path / "disk", {"budget": own_budget()}

    def opened(tenant, how=Repository.open):
        either_store.configure(monkeypatch, tenant)
        return how("s3://backups/site", secret, retry=NO_RETRIES)

    opened(ADMIN, Repository.create).close()
    with opened("agent") as repo, Repository.create(tmp_path / "other", secret) as other:
        disk.write_bytes(noise(3 << 20, 1))
        old = repo.backup(disk, **options).snapshot
        disk.write_bytes(noise(3 << 20, 2))
        new = repo.backup(disk, **options).snapshot
        (tmp_path / "tree").mkdir()
        (tmp_path / "tree/file").write_text("text")
        other.backup(tmp_path / "tree", **options)
        other.copy(repo, **options)
        assert repo.verify(read_data=True, **options).ok
        for forbidden in (lambda: repo.forget([old]), lambda: repo.prune(grace=0, **options)):
            with pytest.raises(StoreError, match="append-only"):
                forbidden()
        assert len(repo.snapshots()) == 3
    with opened(ADMIN) as repo:
        repo.forget([old])
        assert repo.prune(grace=0, **options).snapshots_removed == 1
    with opened("site-reads") as repo:
        assert repo.verify(read_data=True, **options).ok
        repo.restore(new, tmp_path / "back", **options)
    assert (tmp_path / "back").read_bytes() == disk.read_bytes()
