"""Which PVCs and VMs a Backup takes."""

from blockhaul.kubernetes.operator import guests, kinds
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.specs import MAX_ITEMS, Selector
from blockhaul.kubernetes.operator.statuses import Item
from blockhaul.runtime.errors import UsageError


def claims_in(item: Item) -> list[str]:
    return item.pvcs if item.is_vm else [item.object_name]


async def select(backup: Backup) -> list[Item]:
    """The disks of a chosen VM go with it, and not a second time on their own."""
    spec, items = backup.spec, []
    for name in await _names(backup, kinds.VM, spec.vm_selector, spec.vms):
        items.append(item := Item(name=f"vm/{name}", phase="Waiting"))
        if (machine := await backup.cluster.get(kinds.VM, backup.namespace, name)) is None:
            item.fail(f"there is no VirtualMachine {name}")
            continue
        item.pvcs = await _disks_of(backup, machine)
        if not item.pvcs:
            item.fail("it has no disk on a PVC, so there is nothing to back up")
    taken = {claim for item in items for claim in item.pvcs}
    for name in await _names(backup, kinds.CLAIM, spec.pvc_selector, spec.pvcs):
        if name not in taken:
            items.append(Item(name=f"pvc/{name}", phase="Waiting"))
    if not items:
        raise UsageError("it selects no PVC and no VM; check its selectors")
    _check_count(len(items))
    return items


async def _disks_of(backup: Backup, machine: Body) -> list[str]:
    """A running instance may have more, which were plugged in."""
    name = machine["metadata"]["name"]
    instance = await guests.running_instance(backup.cluster, backup.namespace, name)
    planned = guests.claims_of(machine["spec"].get("template", {}).get("spec", {}))
    return list(dict.fromkeys(planned + (guests.claims_of(instance["spec"]) if instance else [])))


async def _names(
    backup: Backup, kind: Kind, selector: Selector | None, given: list[str]
) -> list[str]:
    names = set(given)
    if selector is None:
        return sorted(names)
    labels = selector.query(f"!{kinds.MANAGED}")
    try:
        async for found in backup.cluster.each(kind, backup.namespace, labels, brief=True):
            if not kinds.is_deleting(found):
                names.add(found["metadata"]["name"])
                _check_count(len(names))
    except ApiError as error:
        if error.status == 404:
            raise UsageError("KubeVirt is not installed; leave vmSelector out") from None
        if error.status == 400:
            raise UsageError(f"its selector is wrong: {error}") from None
        raise
    return sorted(names)


def _check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise UsageError(f"it selects more than {MAX_ITEMS} PVCs and VMs; split it by label")
