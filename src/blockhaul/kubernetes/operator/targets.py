"""The PVCs and the VM that a Restore writes. A new PVC is the Restore's until it is whole."""

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import guests, kinds, manifests
from blockhaul.kubernetes.operator.kinds import Body, labels_of
from blockhaul.kubernetes.operator.manifests import Manifest
from blockhaul.kubernetes.operator.objects import Restore
from blockhaul.kubernetes.operator.specs import Renaming
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import size_text

_MIB = 1 << 20
_MODES: dict[str, orders.Mode] = {"volume": "Block", "tree": "Filesystem"}
_LEAST_FILESYSTEM = 1 << 30


class Targets:
    """Of one snapshot. A UsageError fails its item."""

    def __init__(self, restore: Restore, described: orders.Described) -> None:
        self._restore, self._cluster, self._namespace = restore, restore.cluster, restore.namespace
        self._stored, self._attachments = described.snapshot, described.attachments
        self._rename = restore.spec.rename or Renaming()
        members = self._stored.members
        self.claims = {each.name: self._rename.pvcs.get(each.name, each.name) for each in members}
        """The PVC of each member."""
        machines = (name for name in self._attachments if name.endswith(manifests.VM_SUFFIX))
        self._old_vm = next(machines, "").removesuffix(manifests.VM_SUFFIX)
        self._vm = self._rename.vms.get(self._old_vm, self._old_vm)

    def volumes(self) -> list[orders.TargetVolume]:
        return [
            orders.TargetVolume(
                member=each.name, mode=_mode_of(each), path=f"{orders.VOLUME_DIRECTORY}/{index}"
            )
            for index, each in enumerate(self._stored.members)
        ]

    async def check(self) -> list[orders.Member]:
        """Returns the members whose PVC has to be made. Nothing is changed."""
        if len(set(self.claims.values())) < len(self.claims):
            raise UsageError("rename gives two disks the same PVC; give each its own")
        spec, missing = self._restore.spec, []
        if spec.create_vms and not spec.overwrite and await self._vm_exists():
            raise UsageError(f"the VM {self._vm} exists; rename it, or give overwrite: true")
        for member in self._stored.members:
            _mode_of(member)
            claim = await self._cluster.get(kinds.CLAIM, self._namespace, self.claims[member.name])
            if claim is None:
                missing.append(member)
            elif labels_of(claim).get(kinds.OWNER) != self._restore.uid:
                self._check_existing(claim, member)
        return missing

    def _check_existing(self, claim: Body, member: orders.Member) -> None:
        name, mode = claim["metadata"]["name"], claim["spec"].get("volumeMode", "Filesystem")
        if not self._restore.spec.overwrite:
            raise UsageError(f"the PVC {name} exists; rename it, or give overwrite: true")
        if kinds.is_deleting(claim) or kinds.MANAGED in labels_of(claim):
            raise UsageError(f"the PVC {name} is being deleted or restored; try again after that")
        if mode != _mode_of(member):
            raise UsageError(f"the PVC {name} is {mode}, and the backup needs {_mode_of(member)}")
        if mode == "Block" and manifests.capacity_of(claim) < member.size:
            raise UsageError(f"the PVC {name} is too small; expand it to {size_text(member.size)}")

    async def running_vm(self) -> str:
        """If it runs on these disks."""
        if self._vm and (
            instance := await guests.running_instance(self._cluster, self._namespace, self._vm)
        ):
            uses_them = set(guests.claims_of(instance["spec"])) & set(self.claims.values())
            return f"the VM {self._vm} is running" if uses_them else ""
        return ""

    async def create_claim(self, member: orders.Member) -> None:
        restore, name = self._restore, self.claims[member.name]
        old = manifests.read(self._attachments.get(member.name + manifests.CLAIM_SUFFIX))
        metadata = old.metadata_as(name)
        metadata["labels"] |= {kinds.MANAGED: "true", kinds.OWNER: restore.uid}
        metadata["ownerReferences"] = restore.kind.owning(restore.metadata)
        modes = restore.spec.access_modes or old.spec.get("accessModes")
        spec = {
            "accessModes": modes if modes and modes != ["ReadOnlyMany"] else ["ReadWriteOnce"],
            "volumeMode": _mode_of(member),
            "storageClassName": restore.spec.storage_class_name or old.spec.get("storageClassName"),
            "resources": {"requests": {"storage": f"{-(-_size_for(member, old) // _MIB)}Mi"}},
        }
        body = {"metadata": metadata, "spec": spec}
        if await self._cluster.create(kinds.CLAIM, self._namespace, body) is None:
            raise UsageError(f"something else has just made the PVC {name}")

    async def hand_over(self) -> None:
        """From here on, nothing deletes them."""
        for name in self.claims.values():
            claim = await self._cluster.get(kinds.CLAIM, self._namespace, name, brief=True)
            if claim is None or kinds.is_deleting(claim):
                raise UsageError(f"the PVC {name} was deleted during the restore")
            if labels_of(claim).get(kinds.OWNER) == self._restore.uid:
                changes = {
                    "labels": dict.fromkeys([kinds.MANAGED, kinds.OWNER]),
                    "annotations": {kinds.RESTORED_FROM: self._stored.id},
                    "ownerReferences": None,
                }
                await self._cluster.patch(kinds.CLAIM, self._namespace, name, {"metadata": changes})

    async def create_vm(self) -> str:
        """Returns a note on what became of it."""
        if not self._vm:
            return ""
        if await self._vm_exists():
            return f"the VM {self._vm} keeps its present manifest"
        if not self._restore.spec.create_vms:
            return "only its disks were restored; createVms: true makes the VM too"
        manifest = manifests.read(self._attachments[self._old_vm + manifests.VM_SUFFIX])
        try:
            machine = manifests.restored_vm(manifest, self._vm, self.claims)
        except (AttributeError, KeyError, TypeError):
            raise UsageError("the snapshot's manifest is not a VirtualMachine's") from None
        await self._cluster.create(kinds.VM, self._namespace, machine)
        return f"the VM {self._vm} is halted"

    async def _vm_exists(self) -> bool:
        return bool(self._vm and await self._cluster.get(kinds.VM, self._namespace, self._vm))


def _mode_of(member: orders.Member) -> orders.Mode:
    if member.kind not in _MODES:
        raise UsageError(f"{member.name} is a {member.kind}; restore it with the command line")
    return _MODES[member.kind]


def _size_for(member: orders.Member, old: Manifest) -> int:
    if member.kind == "volume":
        return max(member.size, 1)
    try:
        former = manifests.capacity_of({"spec": old.spec, "status": old.status})
    except AttributeError:
        former = 0
    return former or max(member.size * 3 // 2, _LEAST_FILESYSTEM)
