"""A policy with its texts understood: which volumes it chooses, and on what terms jobs run."""

import fnmatch
import functools
import re
from collections.abc import Callable, Mapping

import msgspec

from blockhaul.fleet.hub import quantities
from blockhaul.fleet.hub.columns import derived_id
from blockhaul.fleet.hub.refusals import InvalidError, NotFoundError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.hub.windows import Window
from blockhaul.fleet.policy import JobLimits, Policy, Retry
from blockhaul.fleet.protocol import Backup, Kind, Limits, Prune
from blockhaul.fleet.timetable import Timetable
from blockhaul.runtime.units import parse_zone


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored with each job, so that a changed policy does not change the jobs that it has made."""

    attempts: int
    backoff: float
    timeout: float
    limits: Limits = Limits()
    window: Window | None = None
    copy_to: str | None = None


def terms_of(retry: Retry, limits: JobLimits) -> Terms:
    backoff = quantities.duration(retry.backoff, "retry.backoff")
    timeout = quantities.duration(retry.timeout, "retry.timeout", least=1)
    return Terms(retry.attempts, backoff, timeout, quantities.limits(limits))


class Plan:
    def __init__(self, policy: Policy) -> None:
        quantities.parsed(parse_zone, policy.time_zone, "time-zone")
        self.id, self.name, self.policy = derived_id("policy", policy.name), policy.name, policy
        self.tag = f"policy:{policy.name}"
        self.terms = terms_of(policy.retry, policy.limits)
        self.jitter = quantities.duration(policy.jitter, "jitter")
        self.window = self.objective = None
        if policy.window is not None:
            self.window = Window.parse(policy.window, policy.time_zone)
        if policy.objective is not None:
            self.objective = quantities.duration(policy.objective, "objective", least=1)
        self.prunes = self._prunes()
        self.schedules = self._schedules()
        self.timetables = {kind: self._timetable(kind, it) for kind, it in self.schedules.items()}
        self._spokes = _matcher(policy.select.spokes or ("*",))
        self._sources = _matcher(policy.select.sources or ("*",))
        self._excluded = _matcher(policy.select.exclude)

    def check(self) -> None:
        """What only a new policy needs to be asked."""
        policy = self.policy
        self._timetable("prune", policy.prune.schedule)  # also while there is nothing to prune
        if policy.verify:
            quantities.data_share(policy.verify.read_data, "verify.read-data")
        if policy.copy and policy.copy.to == policy.repository:
            raise InvalidError("copy.to is the repository itself; name a second one")
        if taken := [tag for tag in policy.tags if tag.startswith(("policy:", "job:"))]:
            raise InvalidError(f"tags: '{taken[0]}' is of a kind that the hub sets; choose another")

    def chooses_spoke(self, name: str, labels: Mapping[str, str]) -> bool:
        return self._spokes(name) and self.policy.select.spoke_labels.items() <= labels.items()

    def chooses_source(self, source: str, labels: Mapping[str, str]) -> bool:
        labelled = self.policy.select.labels.items() <= labels.items()
        return labelled and self._sources(source) and not self._excluded(source)

    def forgets_as(self, other: "Plan") -> bool:
        return (self.prunes, self.policy.select) == (other.prunes, other.policy.select)

    def backup(self, volume: Row) -> Backup:
        policy = self.policy
        commands = (policy.pre_command, policy.post_command)
        tags = (self.tag, *policy.tags)
        return Backup(policy.repository, volume.source, volume.name, tags, *commands)

    @functools.cached_property
    def backup_terms(self) -> Terms:
        copy = self.policy.copy
        return msgspec.structs.replace(self.terms, copy_to=copy.to if copy else None)

    def _prunes(self) -> list[Prune]:
        """One for each repository that has rules. The names are left to be filled in."""
        policy, rule = self.policy, self.policy.prune
        keeps = {policy.repository: quantities.keep(policy.keep, "keep")}
        if policy.copy:
            keeps[policy.copy.to] = quantities.keep(policy.copy.keep or policy.keep, "copy.keep")
        grace = unused = None
        if rule.grace is not None:
            grace = quantities.duration(rule.grace, "prune.grace")
        if rule.max_unused is not None:
            unused = quantities.percent(rule.max_unused, "prune.max-unused")
        return [
            Prune(name, keep, (), (self.tag,), policy.time_zone, grace=grace, max_unused=unused)
            for name, keep in keeps.items()
            if keep
        ]

    def _timetable(self, kind: Kind, schedule: str) -> Timetable:
        field = "schedule" if kind == "backup" else f"{kind}.schedule"
        parse = functools.partial(Timetable, zone=self.policy.time_zone)
        return quantities.parsed(parse, schedule, field)

    def _schedules(self) -> dict[Kind, str]:
        policy = self.policy
        schedules: dict[Kind, str] = {"backup": policy.schedule}
        if self.prunes:
            schedules["prune"] = policy.prune.schedule
        if policy.verify:
            schedules["verify"] = policy.verify.schedule
        if policy.drill:
            schedules["drill"] = policy.drill.schedule
        return schedules


@functools.lru_cache(maxsize=4096)
def stored_plan(document: str) -> Plan:
    return Plan(msgspec.json.decode(document, type=Policy))


def all_plans(tx: Transaction) -> list[Plan]:
    return [stored_plan(each) for each in tx.column("SELECT document FROM policies ORDER BY name")]


def find_plan(tx: Transaction, wanted: str) -> Plan:
    document = tx.value("SELECT document FROM policies WHERE id = ? OR name = ?", wanted, wanted)
    if document is None:
        raise NotFoundError(f"there is no policy '{wanted}'; list the policies")
    return stored_plan(document)


def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    compiled = [re.compile(fnmatch.translate(pattern)) for pattern in patterns]
    return lambda text: any(pattern.match(text) for pattern in compiled)
