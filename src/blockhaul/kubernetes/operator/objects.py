"""One of our objects as a pass sees it: its spec, a status to change and save, and its Events."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Self, TypeVar
from weakref import WeakValueDictionary

import msgspec

from blockhaul.kubernetes.operator import kinds, specs, statuses
from blockhaul.kubernetes.operator.client import ApiError, Cluster
from blockhaul.kubernetes.operator.kinds import FINALIZER, STATE, Body, Kind
from blockhaul.kubernetes.operator.metrics import Metrics
from blockhaul.kubernetes.operator.settings import Settings
from blockhaul.kubernetes.operator.statuses import Condition, now
from blockhaul.kubernetes.orders import clipped

_Spec = TypeVar("_Spec", bound=specs.Spec)
_Status = TypeVar("_Status", bound=statuses.Status)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    cluster: Cluster
    settings: Settings
    metrics: Metrics
    account_made_for: dict[str, str] = field(default_factory=dict)
    """In each namespace, the last owner of Moves. Its next ones need not make the account again."""
    _locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def starting_in(self, namespace: str) -> asyncio.Lock:
        """Held from seeing that some PVCs are free until it is stored that they are taken."""
        return self._locks.setdefault(namespace, asyncio.Lock())


class Object(Generic[_Spec, _Status]):
    kind: ClassVar[Kind]
    spec_type: type[_Spec]
    status_type: type[_Status]

    def __init__(self, context: Context, body: Body) -> None:
        self.context, self.cluster = context, context.cluster
        self.metadata: Body = body["metadata"]
        self.namespace: str = self.metadata["namespace"]
        self.name: str = self.metadata["name"]
        self.uid: str = self.metadata["uid"]
        self.generation: int = self.metadata["generation"]
        self.spec = msgspec.convert(body["spec"], self.spec_type)
        self.status = msgspec.convert(body.get("status", {}), self.status_type)
        self._saved = msgspec.json.encode(self.status)

    @classmethod
    async def load(cls, context: Context, namespace: str, name: str) -> Self | None:
        body = await context.cluster.get(cls.kind, namespace, name)
        return None if body is None else cls(context, body)

    @property
    def is_deleting(self) -> bool:
        return "deletionTimestamp" in self.metadata

    def annotation(self, key: str) -> str:
        return str(self.metadata.get("annotations", {}).get(key, ""))

    async def annotate(self, key: str, value: str) -> None:
        changes = {"metadata": {"annotations": {key: value}}}
        await self.cluster.patch(self.kind, self.namespace, self.name, changes)

    async def save(self) -> None:
        if (encoded := msgspec.json.encode(self.status)) != self._saved:
            status = msgspec.to_builtins(self.status)
            self.metadata = await self.cluster.replace_status(self.kind, self.metadata, status)
            self._saved = encoded

    async def mark(self, *, protected: bool, state: str | None = None) -> None:
        """Set the finalizer, and the label by which others find it without reading its status."""
        others = [each for each in self.metadata.get("finalizers", ()) if each != FINALIZER]
        was_protected = FINALIZER in self.metadata.get("finalizers", ())
        protected = protected and (was_protected or not self.is_deleting)
        if (protected, state) != (was_protected, self.metadata.get("labels", {}).get(STATE)):
            changes = {
                "resourceVersion": self.metadata["resourceVersion"],
                "finalizers": others + [FINALIZER] * protected,
                "labels": {STATE: state},
            }
            found = await self.cluster.patch(
                self.kind, self.namespace, self.name, {"metadata": changes}
            )
            self.metadata = found or self.metadata

    async def delete(self) -> None:
        await self.cluster.delete(self.kind, {"metadata": self.metadata})

    def set_condition(self, kind: str, holds: bool, reason: str, message: str = "") -> bool:
        """Returns whether that is news."""
        old = self.status.condition(kind)
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=clipped(message),
            last_transition_time=now(),
            observed_generation=self.generation,
        )
        if old is None:
            self.status.conditions.append(new)
            return True
        if old.status == new.status:
            new.last_transition_time = old.last_transition_time
        self.status.conditions[self.status.conditions.index(old)] = new
        return (old.status, old.reason, old.message) != (new.status, new.reason, new.message)

    async def report(self, kind: str, holds: bool, reason: str, message: str = "") -> None:
        """Set a condition, with an Event if that is news."""
        if self.set_condition(kind, holds, reason, message):
            await self.event(reason, message or reason, warning=not holds)

    async def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        message, time = clipped(message, 1000), now().isoformat()
        level = logging.WARNING if warning else logging.INFO
        _log.log(level, "%s %s/%s: %s", self.kind.name, self.namespace, self.name, message)
        body = {
            "metadata": {"generateName": f"{self.name}-"},
            "involvedObject": {**self.kind.owning(self.metadata)[0], "namespace": self.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "blockhaul-operator"},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await self.cluster.create(kinds.EVENT, self.namespace, body)
        except ApiError as error:  # as in a namespace that is being deleted
            _log.debug("no Event was made: %s", error)


class Repository(Object[specs.RepositorySpec, statuses.RepositoryStatus]):
    kind = kinds.REPOSITORY
    spec_type, status_type = specs.RepositorySpec, statuses.RepositoryStatus


class Schedule(Object[specs.ScheduleSpec, statuses.ScheduleStatus]):
    kind = kinds.SCHEDULE
    spec_type, status_type = specs.ScheduleSpec, statuses.ScheduleStatus


class Backup(Object[specs.BackupSpec, statuses.BackupStatus]):
    kind = kinds.BACKUP
    spec_type, status_type = specs.BackupSpec, statuses.BackupStatus


class Restore(Object[specs.RestoreSpec, statuses.RunStatus]):
    kind = kinds.RESTORE
    spec_type, status_type = specs.RestoreSpec, statuses.RunStatus
