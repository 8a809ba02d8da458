"""The frozen files hold every kind of thing that the source can write.

If this fails for a new kind, freeze a new small repository that has it. Change no old one.
"""

import ast
import re
from pathlib import Path
from typing import get_args

import blockhaul
from blockhaul.repository import config, marks, snapshots
from tests.format.reader import Reader
from tests.format.test_frozen import FROZEN

SOURCE = Path(blockhaul.__file__).parent
PAGE = (FROZEN.parents[2] / "docs/format.md").read_text()
REPOSITORIES = sorted(FROZEN.glob("*/repository"))
NAMES = {
    path.relative_to(folder).as_posix()
    for folder in REPOSITORIES
    for path in folder.rglob("*")
    if path.is_file()
}


def documented_kinds():
    """A pattern for each name in the page's table. Later names in a row give only their end."""
    table = PAGE.partition("## Objects")[2].partition("\n#")[0]
    for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE):
        first, *others = re.findall("`(.*?)`", cell)
        ends = [
            first + end[1:] if end[0] == "…" else f"{first.rpartition('/')[0]}/{end}"
            for end in others
        ]
        for name in (first, *ends):
            yield re.sub("<.*?>", "[0-9a-f]+", name.replace(".", r"\.")).replace("…", ".+")


def texts_in(*paths):
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {node.value for node in nodes if isinstance(getattr(node, "value", None), str)}


def records(area):
    for folder in REPOSITORIES:
        reader = Reader(folder, key_file=folder.parent / "full.key")
        yield from map(reader.record, reader.names(area, ".+"))


def test_each_documented_kind_of_object_is_frozen_and_no_other():
    kinds = list(documented_kinds())
    assert [kind for kind in kinds if not any(re.fullmatch(kind, name) for name in NAMES)] == []
    assert [name for name in NAMES if not re.fullmatch("|".join(kinds), name)] == []


def test_each_prefix_that_the_source_names_is_frozen():
    texts = texts_in(*SOURCE.glob("repository/**/*.py"), SOURCE / "stores/probe.py")
    prefixes = {found[0] for text in texts if (found := re.match("([a-z]+/)+", text))}
    assert {each.partition("/")[0] for each in prefixes} | {"config"} == {
        name.partition("/")[0] for name in NAMES
    }
    assert [each for each in prefixes if not any(name.startswith(each) for name in NAMES)] == []


def test_each_feature_and_each_state_of_a_mark_is_frozen():
    readers = [Reader(each, key_file=each.parent / "full.key") for each in REPOSITORIES]
    assert {each for reader in readers for each in reader.config["features"]} == (
        config.KNOWN_FEATURES
    )
    assert {mark["state"] for mark in records("marks")} == set(get_args(marks.State))


def test_each_kind_of_snapshot_and_of_member_is_frozen_with_all_its_fields():
    found = list(records("snapshots"))
    assert {each["type"] for each in found} == {"snapshot", "fence"}
    assert {field for each in found for field in each} == {
        "type",
        *snapshots.SnapshotRecord.__struct_encode_fields__,
    }
    for field in ("partial", "resume", "original", "attachments", "avoided", "hooked", "parent"):
        assert any(each.get(field) for each in found), field
    members = [member for each in found for member in each.get("members", ())]
    assert {each["kind"] for each in members} == {
        snapshots.VOLUME,
        snapshots.TREE,
        snapshots.STREAM,
    }
    assert {field for each in members for field in each} == set(
        snapshots.Member.__struct_encode_fields__
    )
