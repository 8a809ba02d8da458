"""Laying a profile under the command line: a flag wins over the file, and the file over the
environment."""

import contextlib
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from blockhaul.api import UsageError
from blockhaul.api.settings import anchored
from blockhaul.cli.output import say
from blockhaul.cli.profile_file import (
    S3_VARIABLES,
    SECRETS,
    Table,
    find_file,
    flags_of,
    read_profile,
)
from blockhaul.cli.secrets import names_secret
from blockhaul.runtime.text import path_text, system_text

# botocore prefers these to any profile or file, and a profile that names one means it.
_AMBIENT_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_OBSERVING = ("metrics-file", "metrics-listen", "trace")


@contextlib.contextmanager
def profiled(arguments: Namespace) -> Iterator[None]:
    """Give `arguments` all that `backup` takes, and `keep` and `prune` (mappings, or None)."""
    arguments.config = find_file(arguments.config)
    profile = read_profile(arguments.config, path_text(arguments.profile))
    profile = _anchored(profile, os.path.dirname(arguments.config))
    if arguments.command == "doctor" or arguments.dry_run:  # neither is a run to be recorded
        for key in ("metrics-file", "trace"):
            if key in profile and not os.access(folder := os.path.dirname(profile[key]), os.W_OK):
                say(f"warning: the profile's {key} cannot be written in {folder}")
        profile = {key: value for key, value in profile.items() if key not in _OBSERVING}
    overruled = SECRETS if names_secret(arguments) else ()
    for key, flag in flags_of("").items():
        given = getattr(arguments, flag.dest, None)
        if key not in overruled and (given is None or given is False or given == []):
            setattr(arguments, flag.dest, profile.get(key, flag.default))
    for table in ("keep", "prune"):
        flags = flags_of(table)
        values = {flags[key].dest: value for key, value in profile.get(table, {}).items()}
        setattr(arguments, table, values if table in profile else None)
    # Last, so that a refusal is recorded in the profile's metrics-file.
    _check(profile, f"{arguments.config}: profiles.{arguments.profile}", arguments.command)
    with _environment(_s3_variables(profile.get("s3", {}))):
        yield


def _check(profile: Table, where: str, command: str) -> None:
    has_one = profile.get("sources") or profile.get("command")
    if command == "run" and not (has_one or profile.get("each")):
        raise UsageError(f"{where} has nothing to back up; give it sources or each, or a command")
    if "name" in profile and profile.get("each") and not has_one:
        raise UsageError(f"{where}.name is for the one snapshot of sources, and each makes many")
    if (keep := profile.get("keep")) is None:
        return
    if not any(value for key, value in keep.items() if key != "among-tags"):
        raise UsageError(f"{where}.keep has no rule above 0; add one such as daily = 7")
    if (tags := set(keep.get("among-tags", ()))) and tags.isdisjoint(profile.get("tags", ())):
        raise UsageError(
            f"{where}.keep.among-tags has none of the profile's tags, so its snapshots would "
            "never be forgotten; give both the same tags"
        )


def _anchored(profile: Table, folder: str) -> Table:
    def one(key: str, value: Any) -> Any:
        if key == "s3":
            return _anchored(value, folder)
        if key in ("sources", "each"):
            return [anchored(system_text(each), folder, is_pattern=key == "each") for each in value]
        if key == "exclude":
            return list(map(system_text, value))
        if key == "exclude-file":
            return [one("-file", each) for each in value]
        if key.endswith("command"):
            return f"cd {shlex.quote(folder)} || exit; {system_text(value)}"
        is_path = key.endswith("-file") or key in ("trace", "ca-bundle")
        if is_path or (key == "repository" and "://" not in value and value[:3].lower() != "s3:"):
            return os.path.join(folder, os.path.expanduser(system_text(value)))
        return value

    return {key: one(key, value) for key, value in profile.items()}


def _s3_variables(settings: Table) -> dict[str, str | None]:
    variables: dict[str, str | None] = {S3_VARIABLES[key]: each for key, each in settings.items()}
    if "profile" in settings or "credentials-file" in settings:
        variables |= dict.fromkeys(_AMBIENT_KEYS)
    if "profile" in settings:
        variables["AWS_DEFAULT_PROFILE"] = None
    if "endpoint" in settings:
        variables["AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"] = "false"
    return variables


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = system_text(value)

    before = {name: os.environ.get(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)
