import msgspec
import pytest

from blockhaul import (
    BlockhaulError,
    DamageError,
    NewerFormatError,
    NoRepositoryError,
    Password,
    Repository,
    RepositoryExistsError,
    StoreError,
    UsageError,
    WriteOnlyError,
    WrongSecretError,
)
from blockhaul.repository import keys
from blockhaul.repository.config import encode_config
from tests.support.rig import BLOCK, new_secret
from tests.support.stores import FaultyStore, MemoryStore
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise


@pytest.fixture(autouse=True)
def quick_passwords(monkeypatch):
    monkeypatch.setattr(keys, "STRETCHING", keys.Stretching(512, 1, 1))


@pytest.fixture
def writer(rig):
    secret = new_secret()
    rig.repo.add_key(secret, write_only=True)
    return Repository.open(rig.store, secret)


def never_asked():
    raise AssertionError("the secret was asked for")


def test_a_write_only_key_backs_up_dedupes_and_tracks(rig, writer):
    volume = SparseVolume.of(noise(50 * BLOCK))
    rig.backup(volume, "original")
    source = TrackingSource(volume)
    assert writer.backup(source).bytes_new == 0
    volume.write(b"new", 0)
    assert writer.backup(source).tracking == {"disk": "used"}
    assert writer.verify().ok
    assert rig.streamed("disk") == volume.bytes()


def test_a_write_only_key_cannot_read_or_gain_the_right_to(rig, writer, tmp_path):
    writer.backup(PlainSource(SparseVolume.of(b"secret")))
    writer.change_secret(Password("changed"))
    writer = Repository.open(rig.store, Password("changed"))
    for attempt in [
        lambda: writer.restore("disk", tmp_path / "out"),
        lambda: writer.volume("disk"),
        lambda: writer.verify(read_data=True),
        lambda: writer.add_key(new_secret()),
        lambda: writer.remove_key(writer.keys()[0].id),
    ]:
        with pytest.raises(WriteOnlyError):
            attempt()
    _, keyring = keys.unlock(rig.memory, bytes.fromhex(writer.id), Password("changed"))
    assert keyring.data_private is None


def test_an_added_key_opens_the_repository_until_it_is_removed(rig):
    rig.backup(SparseVolume.of(b"data"))
    key = rig.repo.add_key(Password("caf\u00e9"), label="spare")
    listed = rig.repo.keys()
    assert [(k.label, k.kind, k.current) for k in listed] == [
        ("", "key file", True),
        ("spare", "password", False),
    ]
    rig.repo.remove_key(key.id[:8], dry_run=True)
    assert Repository.open(rig.store, Password("cafe\u0301")).verify(read_data=True).ok
    rig.repo.remove_key(key.id[:8])
    with pytest.raises(WrongSecretError, match="wrong password"):
        Repository.open(rig.store, Password("caf\u00e9"))


def test_a_changed_secret_replaces_the_old_one(rig):
    rig.repo.change_secret(Password("one"))
    key = rig.repo.change_secret(Password("two"))
    assert Repository.open(rig.store, Password("two")).keys() == [key]
    for old in (rig.secret, Password("one")):
        with pytest.raises(WrongSecretError):
            Repository.open(rig.store, old)


@pytest.mark.parametrize("method", ["change_secret", "add_key"])
def test_a_new_key_that_the_store_garbles_is_refused_and_the_old_one_stays(rig, method):
    rig.store.once("after", "put", "keys/", lambda name: rig.memory.flip(name, 40))
    with pytest.raises(DamageError, match="new key"):
        getattr(rig.repo, method)(new_secret())
    (key,) = Repository.open(rig.store, rig.secret).keys()
    assert key.current


@pytest.mark.usefixtures("writer")
def test_the_last_key_that_can_read_stays(rig):
    own, damaged = rig.repo.keys()[0], rig.repo.add_key(new_secret())
    rig.memory.flip(f"keys/{damaged.id}", 40)
    with pytest.raises(BlockhaulError, match="last key that can read"):
        rig.repo.remove_key(own.id)
    assert rig.store.requests("delete") == []


def test_two_keys_that_remove_each_other_leave_one(rig):
    own, other = rig.repo.keys()[0], rig.repo.add_key(new_secret())
    rig.store.once("before", "delete", "keys/", lambda _: rig.memory.delete(f"keys/{own.id}"))
    with pytest.raises(BlockhaulError, match="last key that can read"):
        rig.repo.remove_key(other.id)
    assert rig.repo.keys() == [other]


def test_one_secret_cannot_have_two_keys(rig):
    with pytest.raises(UsageError, match="already"):
        rig.repo.add_key(rig.secret, write_only=True)


def rewrite_config(rig, **changes):
    repo = rig.inside()
    config = msgspec.structs.replace(repo.config, **changes)
    rig.memory.put("config", encode_config(config, repo.sealer))


def test_a_newer_format_is_refused_before_the_secret_is_asked_for(rig):
    rewrite_config(rig, version=2)
    with pytest.raises(NewerFormatError, match="version 2"):
        Repository.open(rig.store, never_asked)


def test_an_unknown_feature_is_refused_by_name(rig):
    rewrite_config(rig, features=["teleport"])
    with pytest.raises(NewerFormatError, match="teleport"):
        Repository.open(rig.store, rig.secret)


def test_a_repository_is_opened_only_where_one_is_and_made_only_where_nothing_is(rig):
    other = MemoryStore()
    other.put("photo.jpg", b"")
    with pytest.raises(NoRepositoryError):
        Repository.open(other, never_asked)
    with pytest.raises(StoreError, match="not empty"):
        Repository.create(other, never_asked)
    with pytest.raises(RepositoryExistsError):
        Repository.create(rig.store, never_asked)


def test_of_two_creations_at_once_one_wins_whole():
    memory, secret = MemoryStore(), new_secret()
    store = FaultyStore(memory)
    store.once("before", "put", "config", lambda _: Repository.create(memory, secret))
    with pytest.raises(RepositoryExistsError):
        Repository.create(store, new_secret())
    assert len(Repository.open(memory, secret).keys()) == 1


def test_an_interrupted_creation_leaves_nothing_for_verify_to_complain_of():
    def fail(_):
        raise StoreError("the store is down")

    store, secret = FaultyStore(MemoryStore()), new_secret()
    store.put("keys/notes", b"not ours")
    store.once("before", "put", "config", fail)
    with pytest.raises(StoreError):
        Repository.create(store, secret)
    assert Repository.create(store, secret).verify().problems == ()
    assert store.get("keys/notes") == b"not ours"


def test_no_object_shows_data_or_names(rig):
    volume = SparseVolume.of(b"PLAIN content " * 5000)
    source = PlainSource({"PLAIN-member": volume}, "PLAIN-source", {"PLAIN-file": b"PLAIN xml"})
    rig.backup(source, "PLAIN-name", tags=["PLAIN-tag"], compression="off")
    rig.repo.add_key(Password("PLAIN-password"), label="PLAIN-label")
    keyring = rig.inside().keyring
    hidden = [b"PLAIN", b"PLAIN".hex().encode(), *msgspec.structs.astuple(keyring)]
    for name, content in rig.memory.objects.items():
        assert [text for text in hidden if text in name.encode() + content] == []


def test_a_change_of_secret_that_cannot_delete_says_that_the_old_one_still_works(rig):
    def deny(name):
        raise StoreError("access denied")

    (old,) = rig.repo.keys()
    rig.store.once("before", "delete", "keys/", deny)
    with pytest.raises(StoreError, match=f"so does the old one until .* remove {old.id}"):
        rig.repo.change_secret(new_secret())
    assert len(rig.repo.keys()) == 2
