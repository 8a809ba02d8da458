"""Whether a tree's file holds an entry's content, by hashes alone: no chunk is downloaded."""

import contextlib

from blockhaul.repository.blobs import hash_blob
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Entry
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import allocate, is_zero
from blockhaul.trees.base import Content, Dense, Item, Reading, Tree, UnreadableError
from blockhaul.volumes.throttled import ThrottledContent


class Comparer:
    """For one thread."""

    def __init__(self, repo: Repo, listing: ListingReader, tree: Tree) -> None:
        self._job = repo.job
        self._key = repo.keyring.hash_key("block")
        self._listing = listing
        self._tree = tree
        self._buffer = allocate(MAX_BLOCK_SIZE)

    def reading_if_same(self, item: Item, entry: Entry) -> Reading | None:
        if item.size == entry.size and entry.is_whole:
            with contextlib.suppress(UnreadableError), self._tree.open(item) as content:
                if self._matches(ThrottledContent(content, self._job), entry):
                    reading = content.finish()
                    return None if reading.problem else reading
        return None

    def _matches(self, content: Content, entry: Entry) -> bool:
        position = 0
        for chunk in self._listing.chunks(entry):
            end = position + chunk.size
            while position < end:
                self._job.check()
                content.seek(position)
                if chunk.ref is None and (hole := content.skip_hole()):
                    position = min(position + hole, end)
                    continue
                data = self._buffer[: end - position]
                position += (count := Dense(content).fill(data))
                self._job.count(read=count)
                is_same = hash_blob(self._key, data) == chunk.ref.id if chunk.ref else is_zero(data)
                if count < len(data) or not is_same:
                    return False
        content.seek(position)
        return True
