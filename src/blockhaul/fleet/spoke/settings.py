"""Reading the spoke's file. All that can be wrong in it is refused before the hub is asked."""

import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from blockhaul.api import Budget, Limits, RetryPolicy, S3Access, UsageError
from blockhaul.api.settings import check_setting
from blockhaul.fleet.spoke.file import RepositoryTable, SourceTable, SpokeFile, Word
from blockhaul.fleet.spoke.link import Timing
from blockhaul.fleet.spoke.patterns import Pattern
from blockhaul.fleet.spoke.repositories import KnownRepository
from blockhaul.runtime.addresses import parse_host_and_port
from blockhaul.runtime.ownership import other_writers
from blockhaul.runtime.settings_file import at_key, parsed, parsed_duration, read_toml, shaped
from blockhaul.runtime.text import path_text, system_text
from blockhaul.runtime.units import parse_duration, parse_iops, parse_rate, parse_size

COMMAND = "command:"
_SYSTEM_STATE = "/var/lib/blockhaul/spoke"
_MOST_OWN_LABELS = 60  # discovery adds some


@dataclass(frozen=True)
class SourceRule:
    pattern: Pattern
    table: SourceTable
    command: str | None


@dataclass(frozen=True)
class TargetRule:
    pattern: Pattern
    overwrite: bool


@dataclass(frozen=True)
class Settings:
    """Paths are absolute, and commands run in the file's directory."""

    path: str
    file: SpokeFile
    hubs: tuple[str, ...]
    ca_file: str | None
    token_file: str | None
    state: str
    budget: Budget
    timing: Timing
    metrics_listen: tuple[str, int] | None
    repositories: Mapping[str, KnownRepository]
    sources: tuple[SourceRule, ...]
    targets: tuple[TargetRule, ...]
    commands: Mapping[str, str]


def read_spoke_file(path: str) -> Settings:
    document, status = read_toml(path := os.path.abspath(path))
    if found := other_writers(path, status):
        problem, step = found
        raise UsageError(f"{problem}, and this file says what the hub may do here; {step}")
    with at_key(path_text(path)):
        return _Reader(path, shaped(document, SpokeFile)).settings()


class _Reader:
    def __init__(self, path: str, file: SpokeFile) -> None:
        self._path = path
        self._folder = os.path.dirname(path)
        self._file = file

    def settings(self) -> Settings:
        file = self._file
        hubs = file.checked_hubs()
        if not file.repositories:
            raise UsageError("there is no repository; add a table such as [repositories.main]")
        return Settings(
            path=self._path,
            file=file,
            hubs=hubs,
            ca_file=self._located(file.ca_file),
            token_file=self._located(file.token_file),
            state=self._located(file.state) or _default_state(),
            budget=self._budget(),
            timing=Timing(
                discover_every=parsed_duration("discover-every", file.discover_every, 1),
                stall_after=parsed_duration("stall-after", file.stall_after, 1),
            ),
            metrics_listen=self._metrics_address(),
            repositories={name: self._repository(name) for name in file.repositories},
            sources=tuple(map(self._source, range(len(file.sources)))),
            targets=tuple(map(self._target, range(len(file.targets)))),
            commands={
                name: self._command(shaped(text, Word, f"commands.{name}"))
                for name, text in file.commands.items()
            },
        )

    def _located(self, path: str | None) -> str | None:
        return path and os.path.join(self._folder, os.path.expanduser(system_text(path)))

    def _command(self, text: str) -> str:
        return f"cd {shlex.quote(self._folder)} || exit; {system_text(text)}"

    def _metrics_address(self) -> tuple[str, int] | None:
        given = self._file.metrics_listen
        return None if given is None else parse_host_and_port(str(given), "metrics-listen")

    def _budget(self) -> Budget:
        file, rates = self._file, {}
        for name in ("upload", "download", "read", "iops"):
            parse = parse_iops if name == "iops" else parse_rate
            rate = parsed(f"limit-{name}", parse, getattr(file, f"limit_{name}"))
            rates[name] = None if math.isinf(rate) else rate
        given: dict[str, Any] = {} if file.cpus is None else {"cpus": file.cpus}
        if file.memory:
            given["memory"] = parsed("memory", parse_size, file.memory)
        return Budget(**given, shared_by=file.jobs, limits=Limits(**rates))

    def _repository(self, name: str) -> KnownRepository:
        table = shaped(self._file.repositories[name], RepositoryTable, f"repositories.{name}")
        with at_key(f"repositories.{name}"):
            secrets = (table.key_file, table.password_file, table.password_command)
            if sum(each is not None for each in secrets) != 1:
                raise UsageError("give one of key-file, password-file and password-command")
            s3 = asdict(table.s3)
            s3 |= {key: self._located(s3[key]) for key in s3 if key.endswith(("file", "bundle"))}
            is_remote = "://" in table.location or table.location[:3].lower() == "s3:"
            if any(s3.values()) and not is_remote:
                raise UsageError("it has an s3 table, and its location is no s3://bucket/prefix")
            check_setting("rdma", table.rdma)
            retry = None
            if table.retry_for:
                seconds = parsed_duration("retry-for", table.retry_for, 0)
                retry = RetryPolicy(faults=seconds, throttling=seconds)
            return KnownRepository(
                location=table.location if is_remote else str(self._located(table.location)),
                key_file=self._located(table.key_file),
                password_file=self._located(table.password_file),
                password_command=table.password_command and self._command(table.password_command),
                s3=S3Access(**s3),
                timeout=parsed_duration("timeout", table.timeout, 0.001, 86400),
                retry=retry,
                rdma=table.rdma,
                known_as=table.known_as,
                allow=table.allow,
                least_grace=parsed("least-grace", parse_duration, table.least_grace),
                keep_within=parsed("keep-within", parse_duration, table.keep_within),
            )

    def _source(self, number: int) -> SourceRule:
        table = self._file.sources[number]
        with at_key(f"sources[{number}]"):
            if len(table.labels) > _MOST_OWN_LABELS:
                raise UsageError(f"a source may have {_MOST_OWN_LABELS} labels; give fewer")
            check_setting("exclude", table.exclude)
            if table.command and table.name and not table.match:
                pattern = Pattern(COMMAND + table.name, COMMAND, ())
                return SourceRule(pattern, table, self._command(table.command))
            if table.command or not table.match:
                raise UsageError("give either match, or a command and its name")
            text = system_text(table.match)
            pattern = Pattern.parse(text, self._folder, follow_links=table.follow_links)
            if table.name and not pattern.is_exact:
                raise UsageError("a name is for one source, and a pattern fits many; remove it")
            return SourceRule(pattern, table, None)

    def _target(self, number: int) -> TargetRule:
        table = self._file.targets[number]
        with at_key(f"targets[{number}]"):
            text = system_text(table.match)
            pattern = Pattern.parse(text, self._folder, follow_links=table.follow_links)
        return TargetRule(pattern, table.overwrite)


def _default_state() -> str:
    import platformdirs

    own = platformdirs.user_data_path("blockhaul") / "spoke"
    return _SYSTEM_STATE if os.geteuid() == 0 and "XDG_DATA_HOME" not in os.environ else str(own)
