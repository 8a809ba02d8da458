import io
import sys
from pathlib import Path

import pytest

from blockhaul.cli.changed import read_changed
from tests.cli.harness import BLOCK, holds, patch

LIST = '[\n{"offset": 262144, "length": 7}\n]'
INCREMENTAL = ("backup", "disk", "--name", "db", "--parent", "db", "--changed")


@pytest.mark.parametrize(
    "content",
    [
        LIST.encode(),
        LIST.encode("utf-8-sig"),
        LIST.encode("utf-16"),
        LIST.replace("\n", "\r\n").encode(),
        b'[{"Length": 7, "Offset": 262144}]',
        b'[{"offset": 262144, "length": 7, "exists": "false"}]',
    ],
)
def test_a_list_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    assert read_changed(str(tmp_path / "list")) == [(262144, 7)]


@pytest.mark.parametrize("origin", ["list", "-"])
def test_listed_changes_make_a_whole_snapshot(cli, saved, monkeypatch, origin):
    patch("disk", BLOCK, b"changed")
    Path("list").write_text(LIST)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LIST.encode())))
    made = cli(*INCREMENTAL, origin, "--json").json
    assert (made["members"][0]["tracking"], made["bytes_new"]) == ("used", BLOCK)
    cli("restore", "db", "out")
    assert holds("out", Path("disk").read_bytes())


def test_a_rescan_sets_the_list_aside(cli, saved):
    Path("list").write_text("[]")
    made = cli(*INCREMENTAL, "list", "--rescan", "--json").json
    assert "rescan" in made["members"][0]["tracking"]
    assert made["bytes_read"] == made["size"]


def test_a_list_that_could_be_misread_is_refused(cli, saved):
    for content, message in [
        ("", "JSON list"),
        (LIST[:-1], "line 3"),
        (LIST + LIST, "Extra data"),
        ("[" * 100_000, "JSON list"),
        ('{"offset": 0, "length": 1}', "holds no list"),
        ("[[0, 1]]", "item 1"),
        ('[{"offset": 0, "size": 1}]', "item 1"),
        ('[{"offset": 0, "Offset": 9, "length": 1}]', "twice"),
        ('[{"start": 0, "length": 65536, "data": true, "offset": 327680}]', '"start"'),
        *[
            (f'[{{"offset": {value}, "length": 1}}]', "whole numbers")
            for value in ("-1", "0.5", '"0"', "null", "true", "NaN")
        ],
    ]:
        Path("list").write_text(content)
        assert cli(*INCREMENTAL, "list").failed(2, message), content[:80]
    assert len(cli("snapshots", "--json").json) == 1


def test_a_list_needs_a_parent_and_must_be_there(cli, saved, monkeypatch):
    Path("list").write_text(LIST)
    assert cli("backup", "disk", "--changed", "list").failed(2, "needs --parent")
    assert cli(*INCREMENTAL, "absent").failed(2, "No such file")
    monkeypatch.setattr(sys, "stdin", None)
    assert cli(*INCREMENTAL, "-").failed(2, "stdin is closed")
