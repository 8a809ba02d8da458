"""A policy, spelled the same in a TOML file and in the admin API.

Durations, sizes and rates are text, as on the command line. The hub checks what they mean.
"""

from typing import Annotated

from msgspec import Meta, field

from blockhaul.fleet.protocol import Labels, Name, Text
from blockhaul.runtime.settings_file import Table

_Texts = Annotated[tuple[Text, ...], Meta(max_length=100)]
_Kept = Annotated[int, Meta(ge=0, le=1_000_000)]


class Selector(Table, frozen=True):
    """A volume must fit every key that is given, and one pattern of a list. Empty fits all."""

    spokes: _Texts = ()
    spoke_labels: Labels = field(default_factory=dict)
    sources: _Texts = ()
    labels: Labels = field(default_factory=dict)
    exclude: _Texts = ()
    """Patterns of sources."""


class KeepRules(Table, frozen=True):
    last: _Kept = 0
    within: Text | None = None
    hourly: _Kept = 0
    daily: _Kept = 0
    weekly: _Kept = 0
    monthly: _Kept = 0
    yearly: _Kept = 0


class JobLimits(Table, frozen=True):
    upload: Text | None = None
    download: Text | None = None
    read: Text | None = None
    cpus: Annotated[float, Meta(gt=0, le=4096)] | None = None
    memory: Text | None = None


class Retry(Table, frozen=True):
    attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    backoff: Text = "1m"
    """The longest pause before the second attempt. It doubles each time, up to an hour."""
    timeout: Text = "24h"
    """An attempt that runs longer is stopped, and has failed."""


class CopyRule(Table, frozen=True):
    """Each new snapshot is copied."""

    to: Name
    keep: KeepRules | None = None
    """By default, as in the first repository."""


class PruneRule(Table, frozen=True):
    """When `keep` is applied, and space is freed."""

    schedule: Text = "0 12 * * *"
    grace: Text | None = None
    max_unused: Text | None = None


class VerifyRule(Table, frozen=True):
    schedule: Text
    read_data: Text | None = None


class DrillRule(Table, frozen=True):
    """Each volume's newest snapshot is read back."""

    schedule: Text
    spoke: Name | None = None
    """By default the volume's own, whose key may be write-only."""


class Policy(Table, frozen=True):
    name: Name
    repository: Name
    """As the spokes' files call it."""
    schedule: Text
    """Cron: five fields, or six with the seconds first."""
    select: Selector = Selector()
    time_zone: Text = "UTC"
    jitter: Text = "0"
    """Each volume starts at its own fixed offset, up to this long after the scheduled time."""
    window: Text | None = None
    """Such as `22:00-06:00`. Scheduled backups start only within it."""
    objective: Text | None = None
    """The recovery point objective: how old the newest snapshot may be."""
    keep: KeepRules | None = None
    """Without it, nothing is forgotten or pruned."""
    prune: PruneRule = PruneRule()
    copy: CopyRule | None = None
    verify: VerifyRule | None = None
    drill: DrillRule | None = None
    limits: JobLimits = JobLimits()
    retry: Retry = Retry()
    tags: Annotated[tuple[Name, ...], Meta(max_length=20)] = ()
    pre_command: Name | None = None
    post_command: Name | None = None
    paused: bool = False
