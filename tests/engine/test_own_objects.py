"""No restore overwrites the repository that it reads."""

import re
from pathlib import Path

import pytest

from blockhaul import KeyFile, Repository, UsageError

FORMAT = (Path(__file__).parents[2] / "docs/format.md").read_text()
OBJECTS = FORMAT.partition("## Objects")[2].partition("\n## ")[0]
CONTENT = b"a disk" * 1024


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("disk").write_bytes(CONTENT)
    Path("tree").mkdir()
    Path("tree/config").write_text("of something else")
    Path("alias").symlink_to("safe")
    with Repository.create("safe", KeyFile.generate("key")) as repository:
        repository.backup("disk", name="disk")
        repository.backup("tree", name="tree")
        yield repository


@pytest.mark.parametrize("target", ["safe/config", Path("alias/config"), "qcow2:safe/config"])
def test_a_volume_does_not_replace_an_object(opened, target):
    before = contents(Path("safe"))
    with pytest.raises(UsageError, match="would reach the repository"):
        opened.restore("disk", target, overwrite=True)
    with (
        pytest.raises(UsageError, match="would reach the repository"),
        opened.disk("disk", restore_to=target, overwrite=True, overlay="overlay"),
    ):
        pass
    assert contents(Path("safe")) == before


def test_a_tree_goes_to_no_directory_of_the_format(opened):
    folders = set(re.findall(r"^\| `(\w+)/", OBJECTS, re.MULTILINE))
    assert {"data", "probes"} < folders
    before = contents(Path("safe"))
    for folder in "", *folders:
        Path("safe", folder).mkdir(exist_ok=True)
        with pytest.raises(UsageError, match="would reach the repository"):
            opened.restore("tree", Path("safe", folder), overwrite=True)
    assert contents(Path("safe")) == before


def test_a_file_that_only_lies_beside_the_objects_is_replaced(opened):
    Path("safe/data.img").write_text("older")
    opened.restore("disk", "safe/data.img", overwrite=True)
    assert Path("safe/data.img").read_bytes() == CONTENT
