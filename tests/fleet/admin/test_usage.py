"""What `blockhaul fleet` accepts and refuses before it asks a hub."""

import re
import shlex
import tomllib
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from blockhaul.cli import admin
from blockhaul.cli.admin.files import read_tables, toml_lines
from blockhaul.cli.arguments import parse
from blockhaul.cli.flags import fleet as options
from blockhaul.fleet import client, protocol, records
from blockhaul.fleet.policy import CopyRule, JobLimits, KeepRules, Policy, Selector
from blockhaul.fleet.routes import ROUTES
from blockhaul.runtime.errors import UsageError

MANUAL = (Path(__file__).parents[3] / "docs/fleet.md").read_text()
POLICY = '[[policy]]\nname = "nightly"\nrepository = "main"\nschedule = "0 2 * * *"\n'


def test_every_route_has_a_command():
    paths = [*Path(admin.__file__).parent.glob("*.py"), Path(client.__file__)]
    source = "".join(path.read_text() for path in paths)
    assert [route.name for route in ROUTES if f'"{route.name}"' not in source] == []


def test_the_choices_are_those_of_the_api():
    assert options.KINDS == protocol.KINDS
    assert get_args(records.ProblemKind) == options.PROBLEM_KINDS
    assert get_args(records.SpokeState) == options.SPOKE_STATES
    assert get_args(records.VolumeState) == options.VOLUME_STATES
    assert (*get_args(records.JobState), "active", "ended") == options.JOB_STATES


def test_each_action_is_in_the_manual():
    assert [action for action in options.COMMANDS if f"`{action}" not in MANUAL] == []


def test_the_manuals_policies_are_valid():
    files = re.findall(r"^\[\[policy\]\].*?(?=^```|^EOF)", MANUAL, re.DOTALL | re.MULTILINE)
    assert all(msgspec.convert(tomllib.loads(text)["policy"], list[Policy]) for text in files)
    assert files


def test_options_may_stand_anywhere_and_a_noun_alone_lists():
    usual = parse(shlex.split("fleet jobs list --state active --hub http://127.0.0.1:1"))
    assert parse(shlex.split("--hub http://127.0.0.1:1 fleet --state ACTIVE jobs")) == usual


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a command"),
        ("spoke", "no command 'spoke' (did you mean spokes?)"),
        ("jobs stop 1", "jobs takes one of: list, show"),
        ("status --token=hunter2", "never an argument"),
        ("enrol --label eu", "write it as region=eu"),
        ("jobs --limit 0", "not a count above 0"),
        ("jobs start backup db --timeout 1h", "give both"),
        ("status --hub hub.example.com", "must look like https://"),
        ("status --hub https://me:hunter2@127.0.0.1", "no user, password or token"),
        ("status --hub https://127.0.0.1:port", "must look like https://"),
        ("status --hub http://127.0.0.1:1 --ca-file ca.pem", "has no TLS"),
        ("status --hub https://127.0.0.1:1 --ca-file ca.pem", "No such file"),
        ("status --token-file hunter2", "cannot read the token file"),
        ("status --token-file /dev/null", "is empty"),
        ("spokes set a --hub http://127.0.0.1:1", "nothing to set"),
        ("enrol --count 0 --hub http://127.0.0.1:1", "at count"),
    ],
)
def test_wrong_usage_is_explained(fleet, monkeypatch, line, message):
    monkeypatch.setenv("BLOCKHAUL_HUB_TOKEN", "secret")
    outcome = fleet(*shlex.split(line))
    assert outcome.failed(2, message), outcome
    assert "hunter2" not in outcome.err


def test_a_missing_token_or_an_empty_address_is_refused(fleet, monkeypatch):
    assert fleet("status").failed(2, "set BLOCKHAUL_HUB_TOKEN")
    monkeypatch.setenv("BLOCKHAUL_HUB", "")
    assert fleet("status").failed(2, "BLOCKHAUL_HUB is empty")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no [[policy]] table"),
        (POLICY.replace("[[policy]]", "[policy]"), "in two brackets"),
        (POLICY.replace("[[policy]]", "[[policies]]"), "`policies` stands outside"),
        (POLICY + "[keep]\ndaily = 7", "write a table of it as [policy.TABLE]"),
        (POLICY + "objective = 26h", "not valid TOML"),
        (POLICY + "objectiv = '26h'", "policy 'nightly': there is an unknown key `objectiv`"),
        (POLICY + "limit-upload = '20M'", "(did you mean `limits.upload`?)"),
        (POLICY + "keep.keep-daily = 7", "(did you mean `daily`?)"),
        (POLICY + "keep-daily = 7", "(did you mean `keep.daily`?)"),
        (POLICY + "zzz = 7", "unknown key `zzz`; correct that"),
        (POLICY + "keep.daily = '7'", "policy 'nightly': at keep.daily, expected a whole number"),
        (POLICY + "[[policy]]", "policy number 2: there is no key `name`"),
    ],
)
def test_a_fault_in_a_file_of_policies_is_named(tmp_path, text, message):
    (path := tmp_path / "policies.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        read_tables(str(path), "policy", Policy)


def test_a_printed_policy_reads_back_the_same_however_it_is_saved(tmp_path):
    odd = 'a "b" \\ \u202e \U0001f4be é.=#'
    policy = Policy(
        odd,
        "main",
        "0 2 * * *",
        select=Selector(sources=("\x1b[2J\n\x7f", "*"), spoke_labels={odd: odd, "empty": ""}),
        keep=KeepRules(),
        copy=CopyRule("offsite", KeepRules(daily=1)),
        limits=JobLimits(cpus=0.5),
        paused=True,
    )
    lines = list(toml_lines("policy", policy))
    assert all(line.isprintable() for line in lines)
    (path := tmp_path / "policies.toml").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    assert read_tables(str(path), "policy", Policy) == [policy]
