"""Making a namespace's Backups agree with what its repository holds. No data is changed here."""

from collections import defaultdict

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds, runs, tags
from blockhaul.kubernetes.operator.objects import Backup, Repository
from blockhaul.kubernetes.operator.specs import MAX_ITEMS
from blockhaul.kubernetes.operator.statuses import Item, Listing
from blockhaul.kubernetes.operator.storing import record_snapshot

_Found = dict[str, orders.Stored]  # by the item's name


async def apply_page(repository: Repository, listing: Listing, page: orders.Listed) -> None:
    found: defaultdict[str, _Found] = defaultdict(dict)
    for stored in page.snapshots:
        if (name := tags.item_name(stored.name)) and len(found[stored.backup]) < MAX_ITEMS:
            found[stored.backup][name] = stored
    last = max((each.backup for each in page.snapshots), default=listing.after)
    unclaimed = dict(found)
    async for body in repository.cluster.each(kinds.BACKUP, repository.namespace, page=10):
        backup = Backup(repository.context, body)
        tag = tags.backup_tag(backup)
        is_on_page = tag > listing.after and (tag <= last or not page.more)
        if backup.spec.repository == repository.name and is_on_page:
            unclaimed.pop(tag, None)
            # An import that was cut short has no items yet, and so none to lose.
            if not (page.unreadable and backup.status.items):
                await _correct(backup, repository, listing, found.get(tag, {}))
    for tag, held in unclaimed.items():
        await _import(repository, tag, held)
    listing.after = last
    listing.snapshots += len(page.snapshots)
    listing.backups += len(found)


async def _correct(backup: Backup, repository: Repository, listing: Listing, held: _Found) -> None:
    status = backup.status
    if backup.is_deleting:
        return
    if backup.spec.imported_from:
        _show_imported(backup, repository, held)
    # A listing that began before a Backup ended may lack its snapshots.
    elif status.completion_time and status.completion_time < listing.began:
        if held:  # the Repository may have been made anew, and Forget must still work
            status.repository_uid = repository.uid
        for item in status.items:
            if item.has_data and item.name not in held:
                item.phase = "Forgotten"
            elif not item.has_data and item.name in held:
                _revive(backup, item, held[item.name])
    else:
        return
    if not held and (backup.spec.imported_from or any(each.snapshot for each in status.items)):
        status.phase = "Forgotten"
    await backup.save()
    if status.phase == "Forgotten":
        await backup.event("Forgotten", "the repository no longer holds its snapshots")
        await backup.delete()


def _revive(backup: Backup, item: Item, stored: orders.Stored) -> None:
    """Its mover committed and could not say so, or someone undid a forget."""
    if item.phase == "Failed":
        item.message = "its mover gave no result, but the snapshot is in the repository"
    record_snapshot(item, stored)
    runs.conclude(backup, backup.status.hook_failure)


async def _import(repository: Repository, tag: str, held: _Found) -> None:
    body = {
        "metadata": {
            "name": tags.imported_name(repository.name, tag),
            "labels": {kinds.STATE: kinds.STORED},
            "ownerReferences": repository.kind.owning(repository.metadata),
        },
        "spec": {
            "repository": repository.name,
            "importedFrom": tag.removeprefix(orders.BACKUP_TAG),
        },
    }
    if created := await repository.cluster.create(kinds.BACKUP, repository.namespace, body):
        backup = Backup(repository.context, created)
        _show_imported(backup, repository, held)
        await backup.save()


def _show_imported(backup: Backup, repository: Repository, held: _Found) -> None:
    """Whether its run stored all that it meant to is not known, so it is never Completed."""
    status = backup.status
    status.phase = "Imported"
    status.repository, status.repository_uid = repository.name, repository.uid
    status.items = [Item(name=name, phase="Completed") for name in sorted(held)]
    for item in status.items:
        record_snapshot(item, held[item.name])
    status.start_time = min((each.time for each in held.values()), default=None)
    status.progress = f"{len(held)}/{len(held)}"
    backup.set_condition("Finished", True, "Imported")
