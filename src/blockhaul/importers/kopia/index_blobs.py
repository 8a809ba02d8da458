"""Chooses and loads the index blobs in force. Superseded ones linger, and name lost packs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec

from blockhaul.importers.kopia.blobs import Blobs
from blockhaul.importers.kopia.index import Index
from blockhaul.importers.kopia.keys import Keys
from blockhaul.importers.kopia.parsing import damaged, parse
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.pool import Threads

_LARGEST_BLOB = 1024 * MIB
_AT_ONCE = 8
_HASH = r"[0-9a-f]{32,64}"
_LEGACY = re.compile(rf"[mn]{_HASH}(-[-\w]+)?", re.ASCII)
_MARKER = re.compile(r"xe([0-9]{1,9})")
_WRITTEN = re.compile(rf"xn([0-9]{{1,9}})_{_HASH}(-[-\w]+)?", re.ASCII)
_COMPACTED = re.compile(
    rf"x([rs])([0-9]{{1,9}})_(?:([0-9]{{1,9}})_)?{_HASH}-s(\w+)-c([0-9]{{1,9}})", re.ASCII
)


class _Blob(msgspec.Struct, frozen=True):
    id: str


class _Compaction(msgspec.Struct, frozen=True, rename="camel"):
    input_metadata: tuple[_Blob, ...] | None = None
    output_metadata: tuple[_Blob, ...] | None = None


def load_index(blobs: Blobs, keys: Keys, has_epochs: bool) -> Index:
    sizes = dict(item for letter in ("x" if has_epochs else "nm") for item in blobs.sizes(letter))

    def fetch(blob: str) -> bytes:
        what = f"index blob {blobs.name(blob)}"
        if sizes[blob] > _LARGEST_BLOB:
            raise damaged(what, f"it holds {sizes[blob]} bytes")
        digest = bytes.fromhex(blob.partition("-")[0][-32:])
        return keys.decrypt(blobs.read(blob, 0, sizes[blob]), digest, what)

    chosen = choose_by_epoch(sizes) if has_epochs else choose_legacy(sizes, fetch)
    index = Index(keys.hash_size)
    with Threads(_AT_ONCE, "index") as threads:
        for blob, data in zip(chosen, threads.map(fetch, chosen, ahead=_AT_ONCE), strict=True):
            index.add(data, f"index blob {blobs.name(blob)}")
    return index


def choose_legacy(blobs: Iterable[str], fetch: Callable[[str], bytes]) -> list[str]:
    """All but those that a finished compaction replaced."""
    known = set(filter(_LEGACY.fullmatch, blobs))
    indexes = {blob for blob in known if blob.startswith("n")}
    replaced: set[str] = set()
    for log in known - indexes:
        compaction = parse(fetch(log), _Compaction, f"compaction log {log}")
        if all(blob.id in indexes for blob in compaction.output_metadata or ()):
            replaced.update(blob.id for blob in compaction.input_metadata or ())
    return sorted(indexes - replaced)


def choose_by_epoch(blobs: Iterable[str]) -> list[str]:
    """Compacted ranges as far as they reach, then each epoch's compaction or else its writes."""
    current = 0
    written: defaultdict[int, list[str]] = defaultdict(list)
    sets: defaultdict[tuple[str, int, int, str, int], list[str]] = defaultdict(list)
    for blob in sorted(blobs):
        if match := _MARKER.fullmatch(blob):
            current = max(current, int(match[1]))
        elif match := _WRITTEN.fullmatch(blob):
            written[int(match[1])].append(blob)
        elif match := _COMPACTED.fullmatch(blob):
            kind, start, end, name, size = match.groups()
            sets[kind, int(start), int(end or start), name, int(size)].append(blob)

    chains: dict[int, list[str]] = {0: []}  # by the first epoch that each leaves uncovered
    unfinished: dict[int, str] = {}
    for (kind, first, last, _, count), members in sorted(sets.items()):
        if len(members) < count:
            unfinished[first] = members[0]
        elif kind == "r" and first in chains:
            chains.setdefault(last + 1, chains[first] + members)
        elif kind == "s" and first <= current - 2:  # later epochs may still be written to
            written[first] = members
    uncovered = max(chains)
    for epoch, member in unfinished.items():
        if epoch >= uncovered and epoch not in written:
            raise _partly_lost(member)
    rest = (blob for epoch, members in written.items() if epoch >= uncovered for blob in members)
    return [*chains[uncovered], *rest]


def _partly_lost(member: str) -> DamageError:
    return damaged(f"index blob {member}", "others of its set are missing, and so are its sources")
