"""What needs no LVM: its programs' output, locators, and running programs."""

import json
import os
import random
import time
from types import SimpleNamespace

import pytest

from blockhaul import CancelledError, UsageError, VolumeError, open_source
from blockhaul.volumes.locator import find_sources, source_sizes
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.lvm.inventory import Group, parse_report
from blockhaul.volumes.lvm.mappings import MapError, Ranges, parse_delta, parse_dump
from blockhaul.volumes.lvm.snapshots import kept_for
from blockhaul.volumes.lvm.thin import check_version
from blockhaul.volumes.source import Request
from tests.sources.lvm.samples import CHUNK, DELTA, DUMP, HEAD, row


def bytewise(text):
    return (bytes([byte]) for byte in text.encode())


def chunks(ranges):
    return [(offset // CHUNK, length // CHUNK) for offset, length in ranges.within(0, 1 << 60)]


def test_a_delta_counts_a_discard_as_a_change_and_not_as_data():
    found = parse_delta(bytewise(DELTA), "2", "3", CHUNK)
    assert chunks(found.changed) == [(2, 3), (9, 1)]
    assert chunks(found.mapped) == [(0, 3), (9, 1)]
    assert found.transaction == "7"


def test_a_dump_merges_neighbours_and_follows_shared_parts():
    found = parse_dump(bytewise(DUMP), "3", CHUNK)
    assert chunks(found.mapped) == [(0, 4), (20, 5), (1 << 36, 1)]
    assert found.mapped.total == 10 * CHUNK


def test_output_that_is_cut_anywhere_is_refused():
    for length in range(len(DELTA.rstrip())):
        with pytest.raises(MapError):
            parse_delta([DELTA[:length].encode()], "2", "3", CHUNK)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('left="2"', 'left="1"'),
        ('size="128"', 'size="256"'),
        ("<different", "<moved"),
        ('begin="9"', 'begin="1"'),
        ('begin="0"', 'begin="-1"'),
        ('begin="9"', f'begin="{1 << 64}"'),
        ('"9" length="1"', '"9" length="0"'),
        ('"9" length="1"', '"9"'),
        (DELTA, f"{HEAD}</superblock>"),
    ],
    ids=range(9),
)
def test_a_delta_that_is_not_quite_what_was_asked_for_is_refused(old, new):
    with pytest.raises(MapError, match="thin_delta"):
        parse_delta([DELTA.replace(old, new).encode()], "2", "3", CHUNK)


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}</superblock>",  # what thin_dump prints for a device that is not there
        DUMP.replace('dev_id="3"', 'dev_id="4"'),
        DUMP.replace('ref name="17"', 'ref name="18"'),
    ],
    ids=range(3),
)
def test_a_dump_without_all_of_the_device_is_not_taken_for_holes(text):
    with pytest.raises(MapError, match="thin_dump"):
        parse_dump([text.encode()], "3", CHUNK)


def test_ranges_answer_any_window_as_a_set_would():
    rng, ranges = random.Random(1), Ranges()
    members = sorted(rng.sample(range(40), 25))
    for member in members:
        ranges.add(member, member + 1)
    for start in range(42):
        for end in range(start, 42):
            found = list(ranges.within(start, end))
            assert all(extent.length for extent in found)
            covered = [n for extent in found for n in range(extent.offset, extent.end)]
            assert covered == [n for n in members if start <= n < end]


def test_versions_of_thin_delta_that_miss_changes_are_not_trusted():
    for good in ("0.7.6", "0.9.0\n", "thin_delta 1.0.6", "1.0.12", "thin_delta 1.1.0"):
        check_version(good)
    for bad in ("0.6.1", "1.0.0", "thin_delta 1.0.5", ""):
        with pytest.raises(MapError):
            check_version(bad)


def test_a_snapshot_is_ours_by_name_and_tag_and_belongs_to_its_thin_origin_or_else_its_tag():
    names = [f"blockhaul-{'a' * 16}-{n:012}" for n in range(4)]
    rows = [
        *(row("a"), row("b"), row("golden", segtype="linear", pool_lv="")),
        row(names[0], origin="b", lv_tags="blockhaul.of=a"),
        row(names[1], lv_tags="backup,blockhaul.of=a"),
        row(names[2], origin="golden", lv_tags="blockhaul.of=a"),
        row(names[3], origin="a"),
        row("renamed", origin="a", lv_tags="blockhaul.of=a"),
    ]
    group = Group("vg", parse_report(json.dumps({"report": [{"lv": rows}]})))
    assert [lv.name for lv in kept_for(group, "a")] == names[1:3]
    assert [lv.name for lv in kept_for(group, "b")] == names[:1]


@pytest.mark.parametrize("text", ["", "  vg lv", '{"report": [{"lv": [{"lv_name": "a"}]}]}'])
def test_a_report_that_is_not_understood_is_an_error(text):
    with pytest.raises(VolumeError, match="cannot understand"):
        parse_report(text)


@pytest.mark.parametrize(
    "text",
    ["", "vg", "vg/", "/dev/vg/lv", "-f/lv", "vg/--all", "@tag/lv", "vg/a b", "../lv", "vg/lv\n"],
)
def test_a_locator_that_lvm_could_take_for_something_else_is_refused(text):
    with pytest.raises(UsageError, match="write lvm:VG/LV"):
        open_source(f"lvm:{text}")


def test_sizes_come_from_one_report(monkeypatch):
    report = [SimpleNamespace(label=f"vg/{name}", size=size) for name, size in (("a", 1), ("b", 2))]
    monkeypatch.setattr("blockhaul.volumes.lvm.backend.list_volumes", [report].pop)
    assert dict(source_sizes(["lvm:vg/b", "lvm:vg/gone"])) == {"lvm:vg/b": 2}


def test_patterns_and_our_own_snapshots_are_no_sources():
    with pytest.raises(UsageError, match="--each"):
        open_source("lvm:vg/*")
    with pytest.raises(UsageError, match=r"write lvm:VG/\*"):
        find_sources("lvm:*")
    with pytest.raises(UsageError, match="blockhaul's own"):
        open_source(f"lvm:vg/blockhaul-{'a' * 16}-{'b' * 12}")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Only these scripts are found as LVM's programs."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(commands, "_SYSTEM_PATH", str(tmp_path))

    def install(program, script=""):
        (tmp_path / program).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (tmp_path / program).chmod(0o755)

    return install


def test_a_missing_program_names_its_package(install):
    for program, package in [("lvm", "lvm2"), ("thin_dump", "thin-provisioning-tools")]:
        with (
            pytest.raises(VolumeError, match=f"{program} is not installed.*{package}"),
            open_source("lvm:vg/lv").claim(Request(None, print)),
        ):
            pass
        install("lvm")
        install("dmsetup")


def test_a_failure_is_told_without_the_warnings_before_it(install):
    install("lvm", "echo '  WARNING: Sum of all.\n  Pool is broken.' >&2; exit 5")
    with pytest.raises(VolumeError, match="cannot act: Pool is broken; "):
        commands.run("act", "lvm")


def test_a_stuck_program_is_given_up(install, monkeypatch):
    monkeypatch.setattr(commands, "_TIMEOUT", 0.05)
    monkeypatch.setattr(commands, "_SILENCE", 0.05)
    install("lvm", "exec sleep 600")
    with pytest.raises(VolumeError, match="did not end"):
        commands.run("act", "lvm")
    with pytest.raises(VolumeError, match="was silent"):
        list(commands.stream(time.sleep, "lvm"))


def test_a_cancelled_job_ends_the_tool_that_it_waits_for(install):
    def sleep(seconds):
        if pids:
            raise CancelledError("stopped")

    install("thin_dump", "echo $$; exec sleep 600")
    pids, pieces = [], commands.stream(sleep, "thin_dump")
    pids.append(int(next(pieces)))
    with pytest.raises(CancelledError):
        next(pieces)
    assert not os.path.exists(f"/proc/{pids[0]}")
