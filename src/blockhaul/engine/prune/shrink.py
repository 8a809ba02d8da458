"""Copying a pack's live blobs, byte for byte, to its next generation."""

from collections.abc import Callable, Iterator

from blockhaul.repository.blobs import BLOB_OVERHEAD, decrypt_blob
from blockhaul.repository.keyring import META, PackId
from blockhaul.repository.pack_reader import SPAN_SIZE, spans
from blockhaul.repository.packs import (
    Generation,
    TableEntry,
    generations_in,
    pack_name,
    put_generation,
    read_table,
)
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import DamageError, ObjectMissingError

_GAP = 256 * KIB


def shrink(
    repo: Repo, area: str, pack: PackId, old: Generation, live: int, trusts_next: Callable[[], bool]
) -> bool:
    """Whether `old` may now be deleted. ObjectMissingError if another process has gone further.

    `trusts_next` is asked if the next generation is there already.
    """
    name = pack_name(area, pack, old.number + 1)
    table = read_table(repo, old)
    entries = {each.ordinal: each for each in table if live >> each.ordinal & 1}
    if len(entries) != live.bit_count():
        raise DamageError(f"{old.name} lacks blobs that a map refers to")
    if len(entries) == len(table):  # healed blobs may be longer than their references say
        return False
    if size := put_generation(repo, name, _blobs(repo, area, pack, old, entries)):
        repo.job.count(freed=-size, rewritten=size)
        return True
    # A repair, another prune or an earlier attempt was first.
    found = [each for _, each in generations_in(repo.store.list(name)) if each.name == name]
    if not found:
        raise ObjectMissingError(f"{name} is gone already")
    if not trusts_next():
        return False
    repo.job.count(freed=-found[0].size)
    return True


def _blobs(
    repo: Repo, area: str, pack: PackId, old: Generation, entries: dict[int, TableEntry]
) -> Iterator[tuple[TableEntry, memoryview]]:
    """Checked where the key allows, so that a bad read does not replace a good pack."""
    can_check = area == META or not repo.keyring.write_only
    cipher = repo.keyring.pack_cipher(area, pack) if can_check else None
    refs = [e.ref(pack) for e in entries.values()]
    plain = memoryview(bytearray(max(ref.length for ref in refs)))
    for span in spans(refs, size=SPAN_SIZE, gap=_GAP):
        start = span[0].offset
        stored = memoryview(bytearray(span[-1].offset + span[-1].length - start))
        if repo.store.get_into(old.name, start, stored) < len(stored):
            raise DamageError(f"{old.name} was cut short")
        for ref in span:
            sealed = stored[ref.offset - start :][: ref.length]
            if cipher:
                decrypt_blob(cipher, ref.id, sealed, plain[: ref.length - BLOB_OVERHEAD])
            yield entries[ref.ordinal], sealed
