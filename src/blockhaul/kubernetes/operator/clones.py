"""Choosing the storage class of a clone: the PVC through which a mover reads a VolumeSnapshot."""

from collections import defaultdict
from typing import Self

from blockhaul.kubernetes.operator import kinds, manifests
from blockhaul.kubernetes.operator.client import Cluster
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.runtime.errors import UsageError

_MAKE_IT_ALIKE = ("provisioner", "parameters", "volumeBindingMode")


class CloneClasses:
    """The storage classes in which a clone is made from its snapshot, and leaves nothing behind.

    A class that retains would keep a volume from each backup. And Kubernetes binds a PVC to an
    unclaimed volume of its class without a look at its dataSource: that volume would be stored.
    """

    def __init__(self, classes: list[Body], unclaimed: list[Body]) -> None:
        self._classes = {each["metadata"]["name"]: each for each in classes}
        self._largest_unclaimed: defaultdict[tuple[str, str], int] = defaultdict(int)
        for spec in (each["spec"] for each in unclaimed):
            key = spec.get("storageClassName", ""), spec["volumeMode"]
            size = manifests.quantity(spec["capacity"]["storage"])
            self._largest_unclaimed[key] = max(self._largest_unclaimed[key], size)

    @classmethod
    async def of(cls, cluster: Cluster) -> Self:
        volumes = cluster.each(kinds.VOLUME, None)
        unclaimed = [each async for each in volumes if "claimRef" not in each["spec"]]
        return cls(await cluster.all(kinds.STORAGE_CLASS, None), unclaimed)

    def choose(self, own: str, mode: str, size: int) -> str:
        """The PVC's own class, or else its like. Raises UsageError."""
        if (wanted := self._classes.get(own)) is None:
            raise UsageError(f"its storage class {own} does not exist; have it made again")
        for name in own, *self._classes:
            is_alike = all(self._classes[name].get(k) == wanted.get(k) for k in _MAKE_IT_ALIKE)
            if is_alike and not self._fault(name, mode, size):
                return name
        raise UsageError(
            f"its storage class {own} {self._fault(own, mode, size)}; have a copy of the class "
            "made, with reclaimPolicy Delete"
        )

    def _fault(self, name: str, mode: str, size: int) -> str:
        if self._classes[name]["reclaimPolicy"] != "Delete":
            return "retains volumes, so each backup would leave one behind"
        if self._largest_unclaimed[name, mode] >= max(size, 1):
            return "has an unclaimed PersistentVolume, which a mover would read in its place"
        return ""
