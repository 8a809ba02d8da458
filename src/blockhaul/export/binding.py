"""Which overlay goes with which snapshot. None is ever laid over other content than its own."""

import contextlib
from pathlib import Path

from blake3 import blake3

from blockhaul.engine.catalog import find_entry, find_member, usable
from blockhaul.export.overlay import Record, read_record
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.errors import BlockhaulError, NoSnapshotError, UsageError
from blockhaul.runtime.text import path_text


def default_directory(*names: str) -> Path:
    import platformdirs  # slow to import

    key = blake3(ascii(names).encode()).hexdigest(8)
    return platformdirs.user_data_path("blockhaul") / "overlays" / key


def base_of(repo: Repo, record: Record, label: str) -> tuple[StoredSnapshot, Member, str]:
    """What an overlay lies on, and the state of that snapshot's mark."""
    if record.repository != repo.config.repository.hex():
        raise UsageError(f"the overlay {label} belongs to another repository; give that one")
    try:
        entry = find_entry(repo, record.snapshot)
    except NoSnapshotError:
        step = "in a versioned bucket, --as-of may still reach it"
        if record.target:
            step = f"if the restore had ended, export {record.target} itself"
        raise NoSnapshotError(
            f"snapshot {record.snapshot}, on which the overlay {label} lies, has been pruned; "
            + step
        ) from None
    snapshot = usable(entry, even_forgotten=True)
    member = find_member(snapshot, record.member)
    if (member.root.hex(), member.size) != (record.root, record.size):
        raise UsageError(f"the overlay {label} does not fit its snapshot; put its record back")
    return snapshot, member, entry.mark.state


def refuse_other_use(
    repo: Repo, record: Record, label: str, wanted: str, member: str | None, target: str | None
) -> None:
    """The words that made an overlay go on meaning its snapshot, when there is a newer one."""
    is_same = path_text(wanted) in (record.spelling, record.snapshot)
    if not is_same and record.repository == repo.config.repository.hex():
        is_same = find_entry(repo, wanted).key.id == record.snapshot
    if not is_same or member not in (None, record.member) or target != record.target:
        use = f", restored to {record.target}" * bool(record.target)
        raise UsageError(
            f"the overlay {label} is for {record.member} of snapshot {record.snapshot}{use}; "
            "export just that, give another --overlay, or delete that directory to start anew"
        )


def warn_of_earlier(repo: Repo, new: Record, directory: Path) -> None:
    """A restart by name finds a newer snapshot, and so another default overlay."""
    for other in directory.parent.iterdir():
        with contextlib.suppress(BlockhaulError):
            old = read_record(other)
            if old is None or old.target or old.snapshot == new.snapshot:
                continue
            if (old.repository, old.name, old.member) == (new.repository, new.name, new.member):
                repo.job.warn(
                    f"this is a new overlay on another snapshot. The writes in {path_text(other)} "
                    f"are in it only if committed; to go on with those, export {old.snapshot}"
                )
