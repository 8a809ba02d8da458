"""Carrying the index over to a prune's number, in few files and without the dead blobs."""

from collections.abc import Mapping

from blockhaul.repository.blobs import MAX_PACK_BLOBS
from blockhaul.repository.index_files import ROW_PLACE, IndexFile, IndexWriter, list_index
from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreFullError
from blockhaul.runtime.pool import Pool

_PAGES_AT_ONCE = 32


def merge_index(repo: Repo, number: int, live: Mapping[PackId, int]) -> None:
    """`live` has a bit for each blob that lives in a pack of the plan."""
    files = [file for file, _ in list_index(repo) if file.number == number - 1]
    # A bit for each blob that is dead or already taken: a merge that was cut short leaves twins.
    unwanted = {pack: ~ordinals for pack, ordinals in live.items()}
    writer, size = IndexWriter(repo, number), ROW_PLACE.size

    def read(part: tuple[IndexFile, int]) -> list[tuple[bytes, bytes]]:
        file, first = part
        try:
            return list(file.read_rows(repo, range(first, first + _PAGES_AT_ONCE)))
        except DamageError:
            repo.job.warn(f"{file.name} is damaged; `blockhaul repair` rebuilds the index")
        except ObjectMissingError:  # another process has merged it
            pass
        return []

    parts = (
        (file, first) for file in files for first in range(0, file.table_pages, _PAGES_AT_ONCE)
    )
    fetchers = repo.job.budget.fetchers
    full: Exception | None = None
    with Pool(repo.job, fetchers, "index") as pool:
        for origin, rows in (page for pages in pool.map(read, parts, fetchers) for page in pages):
            kept = []
            for position, (pack, ordinal) in enumerate(ROW_PLACE.iter_unpack(rows)):
                bits = unwanted.get(pack, 0)
                if ordinal < MAX_PACK_BLOBS and not bits >> ordinal & 1:
                    unwanted[pack] = bits | 1 << ordinal
                    kept.append(rows[position * size : (position + 1) * size])
            try:
                writer.add_rows(origin, kept)
            except StoreFullError as error:  # leaving the pool with it would stop the job
                full = error
                break
    if full:
        raise full
    writer.close()
