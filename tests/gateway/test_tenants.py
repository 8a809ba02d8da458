"""The tenants' file."""

import functools

import pytest

from blockhaul import UsageError
from blockhaul.gateway.tenants import Tenant, read_tenants
from blockhaul.runtime.watched import Watched

SECRET = "0123456789abcdef"
GOOD = f"""
[tenants.a]
access-key = "key-a"
secret-key = "{SECRET}"
prefix = "site/a/"
role = "Append-Only"
quota = "2G"
rate = "8Mbit/s"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.toml"


@pytest.mark.parametrize(
    "text", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n")], ids=["plain", "crlf"]
)
def test_a_file_is_read_however_it_was_saved(path, text):
    path.write_bytes(text.encode())
    [tenant] = read_tenants(path).by_access_key.values()
    assert tenant == Tenant("a", "key-a", SECRET, "site/a/", "append-only", 2 << 30, 1e6)
    assert SECRET not in repr(tenant)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no key `tenants`"),
        (GOOD.replace("quota", "qouta"), "at tenants.a, there is an unknown key `qouta`"),
        (GOOD.replace('prefix = "site/a/"', ""), "no key `prefix`"),
        (GOOD.replace("site/a/", "/"), "prefix has a part that is empty"),
        (GOOD.replace("site/a/", "site/../b"), "prefix has a part"),
        (GOOD.replace("Append-Only", "root"), "role is not one of"),
        (GOOD.replace('"2G"', "2"), "at tenants.a.quota, expected text"),
        (GOOD.replace("8Mbit/s", "fast"), "is not a rate"),
        (GOOD.replace("key-a", "key/a"), "access-key is not"),
        (GOOD.replace(SECRET, SECRET[1:]), "16 to 256"),
        (GOOD + 'secret-key-file = "x"', "either secret-key or secret-key-file"),
        (GOOD.replace("secret-key", "secret-key-file").replace(SECRET, "gone"), "cannot read"),
        (GOOD + GOOD.replace(".a]", ".b]"), "a and b have the same access-key"),
        (GOOD + GOOD.replace("a]", "b]").replace("-a", "-b").replace("/a", "/A"), "letter case"),
    ],
    ids=lambda value: value[-20:].strip().rpartition("\n")[2],
)
def test_a_mistake_is_named_and_the_secret_is_not(path, text, message):
    path.write_text(text)
    with pytest.raises(UsageError, match=message) as caught:
        read_tenants(path)
    assert SECRET[1:] not in str(caught.value)


def test_a_secret_file_is_watched_too_and_a_change_counts_once_it_has_settled(path):
    path.write_text(GOOD.replace("secret-key", "secret-key-file").replace(SECRET, "a.secret"))
    (source := path.with_name("a.secret")).write_text(f"{SECRET}\r\n")
    watched = Watched("the tenants", functools.partial(read_tenants, path))
    source.write_text("a-longer-new-secret-key")
    assert [watched.refresh(force=False) for _ in range(3)] == [False, True, False]
    source.unlink()
    with pytest.raises(UsageError):
        watched.refresh(force=True)
    assert not watched.refresh(force=False)
    assert watched.value.by_access_key["key-a"].secret_key == "a-longer-new-secret-key"
