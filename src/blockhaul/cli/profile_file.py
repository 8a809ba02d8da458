"""Finding and reading the file of profiles, and checking the keys and values of one profile.

A key is a flag without its dashes, and the flag's own parser reads its value.
"""

import difflib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from blockhaul.api import UsageError
from blockhaul.api.settings import check_setting
from blockhaul.cli.flags import COMMANDS
from blockhaul.cli.flags.kinds import Flag
from blockhaul.cli.output import say
from blockhaul.runtime.ownership import other_writers
from blockhaul.runtime.settings_file import find_settings, read_toml

SECRETS = ("key-file", "password-file", "password-command")
S3_VARIABLES = {
    "endpoint": "AWS_ENDPOINT_URL_S3",
    "region": "AWS_REGION",
    "profile": "AWS_PROFILE",
    "credentials-file": "AWS_SHARED_CREDENTIALS_FILE",
    "config-file": "AWS_CONFIG_FILE",
    "ca-bundle": "AWS_CA_BUNDLE",
    "addressing": "BLOCKHAUL_S3_ADDRESSING",
}
TABLES = ("s3", "keep", "prune")
_PRUNE_KEYS = ("max-unused", "grace", "dead-after", "wait")
_NOT_FOR_PROFILES = ("json", "quiet", "parent", "changed")
_SECRET_ITSELF = re.compile(r"pass(word|phrase)|key|(aws.)?(secret|access|session)(?!.*file).*")

Table = dict[str, Any]


@functools.cache
def flags_of(table: str) -> dict[str, Flag]:
    """The keys of a table, where "" is the profile itself."""
    if table == "s3":
        return {key: Flag(f"--{key} TEXT", "") for key in S3_VARIABLES}
    command = COMMANDS[{"": "backup", "keep": "forget", "prune": "prune"}[table]]
    flags = {(flag.names or [flag.dest])[-1].removeprefix("--"): flag for flag in command.flags}
    if table == "prune":
        return {key: flags[key] for key in _PRUNE_KEYS}
    flags["tags"] = flags.pop("tag")
    if table == "keep":
        rules = (key.removeprefix("keep-") for key in flags if key.startswith("keep-"))
        return {rule: flags[f"keep-{rule}"] for rule in rules} | {"among-tags": flags["tags"]}
    return {key: flag for key, flag in flags.items() if key not in _NOT_FOR_PROFILES}


def find_file(given: str | None) -> str:
    return find_settings(given, "BLOCKHAUL_CONFIG", "profiles.toml")


def read_profile(path: str, name: str) -> Table:
    """The parsed values of a profile over those of the defaults. Unset keys are left out."""
    document, status = read_toml(path)
    try:
        _refuse_unknown("", document, ["defaults", "profiles"])
        profiles = _table("profiles", document.get("profiles", {}))
        if name not in profiles:
            there = f"it has {', '.join(profiles)}" if profiles else "add [profiles.NAME]"
            raise UsageError(f"there is no profile '{name}'; {_nearest(name, profiles) or there}")
        defaults = _checked("defaults", document.get("defaults", {}))
        own = _checked(f"profiles.{name}", profiles[name])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    for other in profiles.keys() - {name}:
        try:  # a slip in one profile must not stop the others' backups
            _checked(f"profiles.{other}", profiles[other])
        except UsageError as error:
            say(f"warning: {path}: {error}")
    if any(own.get(key) for key in SECRETS):
        defaults = {key: value for key, value in defaults.items() if key not in SECRETS}
    profile = _merged(defaults, own)
    _check_writers(path, status, profile)
    return profile


def _table(where: str, value: object) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table; start it with a line [{where}]")
    return value


def _checked(where: str, content: object, table: str = "") -> Table:
    """`false` stays False, and takes a default back."""
    content, flags = _table(where, content), flags_of(table)
    _refuse_unknown(where, content, [*flags, *(() if table else TABLES)])
    if len(secrets := [key for key in SECRETS if content.get(key)]) > 1:
        raise UsageError(f"{where} has {' and '.join(secrets)}; keep one")
    checked: Table = {}
    for key, value in content.items():
        if value is False:
            checked[key] = False
        elif key in TABLES:
            inner = {} if key == "prune" and value is True else value
            checked[key] = _checked(f"{where}.{key}", inner, key)
        else:
            try:
                checked[key] = _parsed(flags[key], value)
                check_setting(flags[key].dest, checked[key])
            except UsageError as error:
                raise UsageError(f"{where}.{key}: {error}") from None
    return checked


def _parsed(flag: Flag, value: object) -> object:
    if not flag.values:
        if value is not True:
            raise UsageError("it must be true or false, without quotes")
        return True
    if flag.repeats:
        return [_word(each) for each in (value if isinstance(value, list) else [value])]
    if flag.reader is str:
        return flag.read(_word(value))
    if type(value) not in (str, int, float):
        raise UsageError(f"it must be a number or text in quotes, as for {flag.names[-1]}")
    return flag.read(str(value))


def _word(value: object) -> str:
    if not isinstance(value, str):
        raise UsageError("it must be text in quotes")
    if not value.strip() or "\0" in value:
        raise UsageError("it is empty, or holds a NUL; give a value, or leave the key out")
    return value


def _refuse_unknown(where: str, content: Table, known: list[str]) -> None:
    problems = []
    for key in (key for key in content if key not in known):
        homes = [table for table in ("", *TABLES) if key in flags_of(table)]
        if _SECRET_ITSELF.fullmatch(key.lower()):
            hint = "a profile holds no secret, so use key-file, password-file, password-command "
            hint += "or s3.credentials-file"
        elif key == "tags" and where.endswith(".keep"):
            hint = "among-tags limits the rules to the snapshots with some tag"
        elif homes:
            table = f"a profile's {homes[0]} table" if homes[0] else "the profile's own table"
            hint = f"it belongs in {table}" if where else "put it under [defaults] or a profile"
        elif key.startswith("keep-"):
            hint = f"write it as {key.replace('-', '.', 1)}"
        elif key == "limits":
            hint = "limits such as limit-upload stand in the profile's own table"
        elif not where and isinstance(content[key], dict):
            hint = _nearest(key, known) or f"a profile starts with [profiles.{key}]"
        else:
            hint = _nearest(key, known) or f"the known keys are {', '.join(known)}"
        problems.append(f"unknown key {where}{'.' * bool(where)}{key} ({hint})")
    if problems:
        raise UsageError("; ".join(problems))


def _nearest(word: str, known: Iterable[str]) -> str | None:
    known, word = list(known), word.lower().replace("_", "-")
    close = difflib.get_close_matches(word, known, 1) or [key for key in known if word in key]
    return f"did you mean {close[0]}?" if close else None


def _merged(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> Table:
    merged = {key: value for key, value in {**defaults, **own}.items() if value is not False}
    for key in merged.keys() & TABLES:
        merged[key] = _merged(defaults.get(key) or {}, own.get(key) or {})
    return merged


def _check_writers(path: str, status: os.stat_result, profile: Table) -> None:
    if found := other_writers(path, status):
        problem, step = found
        # The AWS settings may name a credential_process.
        keys = [key for key in profile if key.endswith("command")]
        keys += [f"s3.{key}" for key in profile.get("s3", ()) if key.endswith("-file")]
        if keys:
            raise UsageError(f"{problem}, and the profile's {keys[0]} can run commands; {step}")
        say(f"warning: {problem}, so they can change what is backed up and where; {step}")
