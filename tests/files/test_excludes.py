"""The corners of gitignore's syntax, and patterns that were meant otherwise."""

import subprocess
import sys

import pytest

from blockhaul import UsageError
from blockhaul.trees.excludes import Excludes
from tests.files.trees import back_up, fill


@pytest.mark.parametrize(
    ("pattern", "fits", "misses"),
    [
        ("log.[[:digit:]]", "log.1", "log.d]"),
        ("[![:upper:][:digit:]_]x", "ax", "7x"),
        ("a[!x]b", "a-b", "a/b"),
        ("a[+-9]b", "a.b", "a/b"),
        (r"\[a\]", "[a]", "a"),
        ("caf?", "caf\u00e9", "caf"),
    ],
)
def test_a_set_fits_one_character_of_a_name(pattern, fits, misses):
    excludes = Excludes([pattern])
    assert excludes.has(fits.encode(), is_directory=False)
    assert not excludes.has(misses.encode(), is_directory=False)


@pytest.mark.parametrize("pattern", ["[z-a]", "[[:vowel:]]"])
def test_a_wrong_set_is_refused(pattern):
    with pytest.raises(UsageError, match="exclude"):
        Excludes([pattern])


@pytest.mark.slow
def test_excludes_fit_utf8_names_in_an_ascii_locale(monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    code = r"""
from blockhaul.trees.excludes import Excludes
for pattern in "caf\xe9", "caf\udcc3\udca9":  # from a file, and from the command line
    assert Excludes([pattern]).has(b"caf\xc3\xa9", is_directory=False)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_exclude_that_is_spelled_as_for_a_shell_gets_a_warning(rig, tree):
    fill(tree, {"cache/file": b"x"})
    first, second = back_up(rig, tree, exclude=[f"{tree}/cache", "!./a", "/b", "../c"]).warnings
    assert first.endswith("write '/cache'")
    assert second.endswith("write '!/a'")


def test_a_space_before_the_last_slash_is_part_of_the_name():
    excludes = Excludes(["a /"])
    assert [excludes.has(name, is_directory=True) for name in (b"a ", b"a")] == [True, False]
