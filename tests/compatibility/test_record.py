"""The check can fail: on the product when it is changed, and on each kind of change."""

import dataclasses

import pytest

from blockhaul import Repository
from blockhaul.cli.flags import COMMANDS
from blockhaul.cli.flags.kinds import Flag, Group
from tests.compatibility import __main__ as updating
from tests.compatibility import areas, of_api
from tests.compatibility.record import additions, breaks, from_text, to_text


def found(check, old, new):
    return list(check(from_text(f"f {old};"), from_text(f"f {new};")))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("takes: a: int", "gives: a: int"),
        ("takes: a?: int", "takes: b?: int"),
        ("takes: #1 a: int; #2 b: int", "takes: #1 b: int; #2 a: int"),
        ("takes: a?: int", "takes: a: int"),
        ("takes: a: int", "takes: a: int; b: int"),
        ("takes: a: int|str", "takes: a: int"),
        ("takes: a: 'x'|'y'", "takes: a: 'x'"),
        ("takes: a?: int = 1", "takes: a?: int = 2"),
        ("gives: a: int; b: int", "gives: a: int"),
        ("gives: a: int", "gives: a?: int"),
        ("gives: a: int", "gives: a: int|null"),
        ("gives: a: list[int]", "gives: a: list[int|str]"),
        ("gives: a: 'x'|'y'", "gives: a: 'x'|'z'"),
        ("gives: a = 10", "gives: a = 11"),
    ],
)
def test_a_break_is_found(old, new):
    assert found(breaks, old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("takes: a: int", "takes: a: int; b?: int = 1"),
        ("takes: a: int", "takes: a?: int|str"),
        ("gives: a: int", "gives: a: int; b: str"),
        ("gives: a?: int|null", "gives: a: int"),
        ("gives: a: 'x'", "gives: a: 'x'|'y'"),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert found(breaks, old, new) == []
    assert found(additions, old, new)


@pytest.mark.parametrize("area", areas.AREAS)
def test_a_record_reads_back_as_it_was_written(area):
    assert to_text(areas.promised(area)) == (areas.FOLDER / f"{area}.txt").read_text()


def test_changes_to_the_api_are_found(monkeypatch):
    def abandon(self, snapshot: str) -> None: ...

    monkeypatch.setattr(Repository, "abandon", abandon)
    monkeypatch.delattr(Repository, "keys")
    lesser = dataclasses.make_dataclass("PathDiff", [("source", bytes)], frozen=True)
    monkeypatch.setitem(of_api.PUBLIC, "PathDiff", lesser)
    monkeypatch.setattr(of_api, "_types", lambda *given: ["any"])
    assert {
        "Repository.abandon takes: #1 name: str is gone",
        "Repository.keys takes: all is gone",
        "PathDiff gives: path: str is gone",
        "Progress gives: done: int has become done: any",
    } <= set(breaks(areas.promised("api"), areas.present("api")))


@pytest.mark.slow
def test_a_field_that_a_command_stops_printing_is_found(monkeypatch):
    monkeypatch.setattr("tests.compatibility.of_documents.COMMANDS", {"init": COMMANDS["init"]})
    monkeypatch.setattr("blockhaul.cli.commands.init._FIELDS", ("location",))
    broken = list(breaks(areas.promised("documents"), areas.present("documents")))
    assert "init gives: block_size: integer is gone" in broken


def test_the_command_adds_to_the_record_and_refuses_to_take_away(monkeypatch, tmp_path, capsys):
    (record := tmp_path / "commands.txt").write_text(to_text(areas.present("commands")))
    monkeypatch.setattr(areas, "FOLDER", tmp_path)
    groups = COMMANDS["ls"].groups
    monkeypatch.setattr(COMMANDS["ls"], "groups", [*groups, Group("", Flag("--wide", ""))])
    assert updating.update("commands")
    assert "--wide?" in (text := record.read_text())
    monkeypatch.setattr(COMMANDS["ls"], "groups", groups)
    assert not updating.update("commands")
    assert record.read_text() == text
    assert "refused: ls takes: --wide? is gone" in capsys.readouterr().out
