"""Asking a mover for something. A Move's name follows from its purpose, so none is made twice."""

import re
from typing import Any, Self, TypeVar

import msgspec

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.kinds import Body, digest
from blockhaul.kubernetes.operator.objects import Object, Repository
from blockhaul.kubernetes.operator.settings import MIN_MOVER_MEMORY, Settings
from blockhaul.kubernetes.operator.specs import MoverLimits, RepositorySpec
from blockhaul.runtime.units import parse_size

_Result = TypeVar("_Result", bound=orders.Result)


class Attached(orders.Record, frozen=True, kw_only=True):
    """A PVC that the mover sees at a path."""

    path: str
    mode: orders.Mode
    claim: str = ""
    clone: dict[str, Any] | None = None
    """In place of `claim`: the spec of a PVC that exists only while the mover runs."""


class MoveSpec(orders.Record, frozen=True, kw_only=True):
    order: orders.Order
    secret: str
    ceph_secret: str | None = None
    volumes: list[Attached] = msgspec.field(default_factory=list)


class Move:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.metadata: Body = body["metadata"]
        self.spec = msgspec.convert(body["spec"], MoveSpec)
        self.status: Body = body.get("status", {})
        try:
            self.report = msgspec.convert(self.status, orders.Report)
        except msgspec.ValidationError as error:
            self.report = orders.Report()
            self.status = {"phase": "Failed", "message": f"the mover's report is garbled: {error}"}

    @property
    def is_settled(self) -> bool:
        """Whether it has ended, and its Job and its PVCs are gone."""
        return kinds.labels_of(self.body).get(kinds.STATE) == kinds.SETTLED

    @property
    def has_ended(self) -> bool:
        return self.report.result is not None or self.status.get("phase") == "Failed"

    def result(self, expected: type[_Result]) -> _Result | None:
        return self.report.result if isinstance(self.report.result, expected) else None

    @property
    def reason(self) -> str:
        """Of its failure, fit for a condition."""
        reason = self.report.error.reason if self.report.error else ""
        return reason if re.fullmatch("[A-Za-z]{1,64}", reason) else "MoverFailed"

    @property
    def message(self) -> str:
        """Why it failed or waits."""
        return str(self.status.get("message") or "")


class Moves:
    """Those of one owner, as they were when a pass began."""

    def __init__(self, owner: Object[Any, Any], group: str, found: list[Body]) -> None:
        self._owner, self._group = owner, group
        self._found = {each["metadata"]["name"]: Move(each) for each in found}

    @classmethod
    async def of(cls, owner: Object[Any, Any], group: str = "") -> Self:
        """A `group` is apart from the owner's other Moves."""
        group = group or owner.uid
        found = await owner.cluster.all(kinds.MOVE, owner.namespace, f"{kinds.OWNER}={group}")
        return cls(owner, group, found)

    def __len__(self) -> int:
        return len(self._found)

    def get(self, purpose: str) -> Move | None:
        return self._found.get(self._name(purpose))

    def settled(self, purpose: str) -> Move | None:
        move = self.get(purpose)
        return move if move and move.is_settled else None

    async def start(
        self,
        purpose: str,
        repository: Repository,
        task: orders.Task,
        volumes: list[Attached] | None = None,
    ) -> None:
        """Unless it has been started."""
        if (name := self._name(purpose)) in self._found:
            return
        owner, place = self._owner, repository.spec
        location = orders.Location(url=place.url, endpoint=place.endpoint, region=place.region)
        resources = _resources(owner.context.settings, place)
        uses_ceph = isinstance(task, orders.BackUp) and any(
            isinstance(each.tracker, orders.Rbd) for each in task.volumes
        )
        spec = MoveSpec(
            order=orders.Order(repository=location, resources=resources, task=task),
            secret=place.secret_name,
            ceph_secret=place.ceph.secret_name if place.ceph and uses_ceph else None,
            volumes=volumes or [],
        )
        metadata = {
            "name": name,
            "labels": {kinds.OWNER: self._group, kinds.TASK: task.__struct_config__.tag},
            "finalizers": [kinds.FINALIZER],
            "ownerReferences": owner.kind.owning(owner.metadata),
        }
        body = {"metadata": metadata, "spec": msgspec.to_builtins(spec)}
        if created := await owner.cluster.create(kinds.MOVE, owner.namespace, body):
            self._found[name] = Move(created)

    async def keep_only(self, *purposes: str) -> None:
        """Delete the others, which stops their movers. Each counts here until it is gone."""
        kept = set(map(self._name, purposes))
        for name, move in list(self._found.items()):
            if name not in kept:
                await self._owner.cluster.delete(kinds.MOVE, move.body)
                if move.is_settled:
                    del self._found[name]

    def _name(self, purpose: str) -> str:
        return f"{self._owner.name[:30].replace('.', '-')}-{digest(self._group, purpose)}"


def _resources(settings: Settings, repository: RepositorySpec) -> orders.Resources:
    asked = repository.limits or MoverLimits()
    memory = parse_size(asked.memory) if asked.memory else settings.mover_memory
    return orders.Resources(
        cpus=asked.cpus or settings.mover_cpus,
        memory=max(memory, MIN_MOVER_MEMORY),
        upload=parse_size(asked.upload) if asked.upload else None,
        download=parse_size(asked.download) if asked.download else None,
    )
