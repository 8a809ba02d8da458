"""Writing the index anew from the maps."""

from collections.abc import Callable, Container

from blockhaul.engine.repair.blobs import Finder
from blockhaul.engine.survey import damaged_index_files
from blockhaul.repository.blobs import Ref
from blockhaul.repository.index_files import IndexWriter, list_index
from blockhaul.repository.keyring import DATA
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import StoredSnapshot
from blockhaul.runtime.errors import DeniedError
from blockhaul.runtime.pool import side_by_side


def rebuild_index(
    repo: Repo,
    read_snapshots: Callable[[], list[StoredSnapshot]],
    bad: Container[Ref],
    *,
    keep_sound_files: bool,
) -> int:
    """Returns the number of blocks. Where a map is lost, only the old files know of its blocks."""
    if keep_sound_files:
        old = damaged_index_files(repo, read=True)
    else:
        old = [file.name for file, _ in list_index(repo)]  # first, so that later ones stay
    snapshots = read_snapshots()
    now = look(repo)
    writer, origin, count = IndexWriter(repo, now.number), "", 0

    def add(refs: list[Ref]) -> None:
        nonlocal count
        sound = [ref for ref in refs if ref not in bad]
        writer.add(origin, sound)
        count += len(sound)

    finder = Finder(repo, DATA, add)
    # Newest first, so that a volume's current blocks lie together and in order.
    for snapshot in reversed(snapshots):
        if now.allows_parent(snapshot.key.id, snapshot.key.number):
            origin = snapshot.key.tag
            finder.mark(snapshot.record.members)
    writer.close()

    def delete(name: str) -> None:
        try:
            repo.store.delete(name)
        except DeniedError:
            repo.job.warn("old index files may not be deleted now, so they are left to a prune")

    side_by_side(repo.job, "index", delete, old)
    return count
