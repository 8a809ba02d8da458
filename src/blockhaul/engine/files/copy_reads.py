"""What the backup of a snapshot's tree will read, for a dry run and for thawing."""

import bisect
from collections.abc import Iterator

from blockhaul.engine.files.pairs import paired
from blockhaul.engine.files.stored import Piece, item_of, pieces_of, stamp_of
from blockhaul.repository.chunker import MOST_CHUNK
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.budget import READ_SIZE
from blockhaul.trees.pieced import moved


def pieces_to_read(nodes: NodeReader, member: Member, base: Member | None) -> Iterator[Piece]:
    """If its parent is a copy of `base`. Within large files it errs towards more."""
    listing = ListingReader(nodes, member)
    earlier = ListingReader(nodes, base) if base else None
    for old, new in paired(earlier.entries() if earlier else (), listing.entries()):
        if new is None or (old and stamp_of(old) == stamp_of(new)):
            continue
        pieces = pieces_of(listing, new)
        if earlier and old and (new.size > READ_SIZE or item_of(new).is_sparse):
            yield from _near_changes(list(pieces), list(pieces_of(earlier, old)), new.size)
        else:
            yield from pieces


def _near_changes(new: list[Piece], old: list[Piece], size: int) -> Iterator[Piece]:
    """The other side cuts elsewhere, so it reads on around a change until the cuts meet again."""
    starts, ends = [], []
    for offset, length, old_offset in moved(new, old):
        starts.append(offset + READ_SIZE + MOST_CHUNK if offset or old_offset else 0)
        is_last = offset + length == size and old_offset + length == old[-1].offset + old[-1].length
        ends.append(offset + length - MOST_CHUNK * (not is_last))
    for piece in new:
        run = bisect.bisect_right(starts, piece.offset) - 1
        if run < 0 or piece.offset + piece.length > ends[run]:
            yield piece
