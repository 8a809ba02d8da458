"""Where the contract alone would let a wrong answer pass."""

import io
import os
import tarfile

import msgspec
import pytest

from blockhaul import DamageError, UsageError
from blockhaul.repository.config import ObjectLock
from blockhaul.repository.listings import Entry
from blockhaul.repository.prunes import Plan
from blockhaul.repository.sealing import decode
from blockhaul.runtime.settings_file import read_toml
from blockhaul.trees.excludes import Excludes
from blockhaul.trees.tar import _header


def plan_with(generations):
    planned = ["data", generations, [9] * len(generations), 0.0, [b"\1", 9], False]
    return decode("a plan", msgspec.msgpack.encode({"packs": {bytes(32): planned}}), Plan)


@pytest.mark.parametrize("generations", [[0, 0], [1, 0]])
def test_a_plan_that_would_have_the_newest_generation_deleted_is_damage(generations):
    assert plan_with([0, 1]).packs
    with pytest.raises(DamageError, match="not in order"):
        plan_with(generations)


def test_a_lock_longer_than_any_date_is_damage():
    with pytest.raises(DamageError, match="seconds"):
        decode("it", msgspec.msgpack.encode(ObjectLock("COMPLIANCE", 1 << 62)), ObjectLock)


@pytest.mark.parametrize(
    ("path", "is_excluded"),
    [("aaaaaaaab", True), ("xaxaxaxaxaxaxaxaxb", True), ("aaaaaaab", False)],
)
def test_a_pattern_of_many_stars_fits_what_it_should(path, is_excluded):
    assert Excludes(["*a" * 8 + "*b"]).has(path.encode(), is_directory=False) == is_excluded


def test_a_device_number_too_wide_for_tar_goes_into_an_extended_header():
    entry = Entry(b"tty", 0o20600, 0, 0, 0, 0, b"", os.makedev(5, 1 << 30), {}, None)
    with tarfile.open(fileobj=io.BytesIO(_header(entry, None) + bytes(1024))) as archive:
        found = archive.getmember("tty")
    assert (found.devmajor, found.pax_headers["SCHILY.devminor"]) == (5, str(1 << 30))


def test_an_xattr_whose_name_is_not_utf8_goes_into_tar_as_it_is():
    entry = Entry(b"a", 0o100600, 0, 0, 0, 0, b"", 0, {b"user.caf\xe9": b"v"}, None)
    assert b"28 SCHILY.xattr.user.caf\xe9=v\n" in _header(entry, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a = 1\r\nb =\N{NO-BREAK SPACE}"c"\r\n', r"line 2.*U\+00A0"),
        ("\ufeffa = \N{LEFT DOUBLE QUOTATION MARK}b", r"U\+201C"),
        ("a = 1\rb = 2\r", "CR alone"),
        ("a = b", "need quotes"),
    ],
)
def test_a_character_that_spoils_a_settings_file_unseen_is_named(tmp_path, text, cause):
    (path := tmp_path / "a.toml").write_bytes(text.encode())
    with pytest.raises(UsageError, match=cause):
        read_toml(path)


def test_the_widest_device_number_that_an_import_stores_still_opens():
    entry = Entry(b"tty", 0o20600, 0, 0, 0, 0, b"", (1 << 64) - 1, {}, None)
    assert decode("it", msgspec.msgpack.encode(entry), Entry) == entry
