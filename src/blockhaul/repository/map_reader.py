"""Reading volume maps. Only the nodes asked for are fetched, a level at a time, side by side."""

import mmap
import threading
from collections.abc import Iterable, Iterator

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import BlobOpener, Ref
from blockhaul.repository.keyring import META
from blockhaul.repository.listings import (
    MAX_LISTING_NODE_SIZE,
    decode_listing_node,
    is_listing_node,
    listing_root_id,
)
from blockhaul.repository.maps import (
    FANOUT_BITS,
    LEAF,
    SLOT_MASK,
    Children,
    Node,
    block_count,
    decode_node,
    root_id,
    top_level,
)
from blockhaul.repository.pack_reader import OnDamage, PackReader, raise_damage, spans
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import STREAM, TREE, VOLUME, Member
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError, NewerFormatError, StoreError, UsageError
from blockhaul.runtime.lru import Lru
from blockhaul.runtime.pool import Pool, batched

NODES_AT_ONCE = 128
# Inner nodes are few and lie together, so fetching those in between is cheap. Doing the same for
# leaves would make the bytes of a small incremental follow the size of the volume.
_INNER_GAP = 256 * KIB


class _Scratch(threading.local):
    """Only the pages that a node reaches take memory."""

    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, MAX_LISTING_NODE_SIZE))


def top_level_of(repo: Repo, member: Member) -> int:
    """Of a member of any kind, whose root this checks."""
    if member.kind == VOLUME:
        root = root_id(repo.keyring, member.size, member.block_size, member.top)
    elif member.kind in (TREE, STREAM):
        root = listing_root_id(repo.keyring, member.kind, member.top)
    else:
        raise NewerFormatError(f"member {member.name} is a {member.kind}; upgrade blockhaul")
    if member.root != root:
        raise DamageError(f"the root of member {member.name} does not match its hash")
    if member.kind == VOLUME:
        return top_level(member.size, member.block_size)
    return max(member.level, LEAF)


class NodeReader:
    """Safe to call from many threads. A node that `on_damage` lets pass counts as absent.

    It reads the nodes of listings too, as what they refer to, numbered from 0.
    """

    def __init__(self, repo: Repo, on_damage: OnDamage = raise_damage, leaves: int = 64) -> None:
        self.repo = repo
        self._on_damage = on_damage
        self.packs = PackReader(repo, META)
        self._hash_key = repo.keyring.hash_key("node")
        self._listing_key = repo.keyring.hash_key("listing")
        self._opener = BlobOpener()
        self._scratch = _Scratch()
        self._leaves: Lru[Ref, Children] = Lru(leaves)
        self._inner: Lru[Ref, Children] = Lru(2 * NODES_AT_ONCE)

    def open(self, ref: Ref, cipher: AESGCM, sealed: memoryview) -> tuple[int, Children]:
        """The node's level and children."""
        if is_listing_node(plain := self.plain(ref, cipher, sealed)):
            node = decode_listing_node(self._listing_key, ref.id, plain)
            return node.level, dict(enumerate(node.refs()))
        return decode_node(self._hash_key, ref.id, plain)

    def plain(self, ref: Ref, cipher: AESGCM, sealed: memoryview) -> memoryview:
        """Not yet checked against its id, and valid until this thread's next call."""
        buffer = self._scratch.buffer
        return buffer[: self._opener.open(cipher, ref.id, sealed, buffer)]

    def read(self, level: int, refs: Iterable[Ref]) -> dict[Ref, Children]:
        cache = self._leaves if level == LEAF else self._inner
        wanted = {ref: cache.get(ref) for ref in refs}
        found = {ref: children for ref, children in wanted.items() if children is not None}
        damaged: dict[Ref, DamageError] = {}
        outages: list[StoreError] = []

        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            stored_level, children = self.open(ref, cipher, sealed)
            if stored_level != level:
                raise DamageError("is a node of another level")
            found[ref] = children
            cache.put(ref, children)

        def fetch(span: list[Ref]) -> None:
            try:
                if not outages:
                    self.packs.fetch(span, visit, damaged.__setitem__)
            except StoreError as error:  # in the pool it would end a job that serves more reads
                outages.append(error)

        gap = 0 if level == LEAF else _INNER_GAP
        requests = list(spans(wanted.keys() - found.keys(), size=MIB, gap=gap))
        if len(requests) == 1:
            fetch(requests[0])
        elif requests:
            with Pool(self.repo.job, self.repo.job.budget.fetchers, "map") as pool:
                pool.run(fetch, requests)
        if outages:
            raise outages[0]
        for ref, error in damaged.items():
            self._on_damage(ref, error)
        return found


class MapReader:
    """One member's map. Within a level, nodes and blocks are numbered from the volume's start."""

    def __init__(self, nodes: NodeReader, member: Member) -> None:
        self.top_level = top_level_of(nodes.repo, member)
        if member.kind != VOLUME:
            raise UsageError(
                f"{member.name} is a {member.kind}, and this takes a volume; restore it instead"
            )
        self._node_reader = nodes
        self.member = member
        self.block_size = member.block_size
        self.block_count = block_count(member.size, member.block_size)

    def refs(self, level: int, numbers: Iterable[int]) -> dict[int, Ref]:
        """Those of the given nodes or blocks that exist."""
        numbers = list(numbers)
        if level >= self.top_level:
            top = self.member.top
            return {0: top} if top and level == self.top_level and 0 in numbers else {}
        parents = self.nodes(level + 1, {number >> FANOUT_BITS for number in numbers})
        return {
            number: ref
            for number in numbers
            if (parent := parents.get(number >> FANOUT_BITS))
            and (ref := parent.children.get(number & SLOT_MASK))
        }

    def nodes(self, level: int, numbers: Iterable[int]) -> dict[int, Node]:
        refs = self.refs(level, numbers)
        read = self._node_reader.read(level, refs.values())
        return {number: Node(ref, read[ref]) for number, ref in refs.items() if ref in read}

    def walk(self, level: int, first: int = 0, end: int = 1 << 63) -> Iterator[tuple[int, Ref]]:
        """The nodes or blocks that exist in a range of numbers, in order."""
        if level >= self.top_level:
            yield from self.refs(level, range(first, min(end, 1))).items()
            return
        parents = self.walk(level + 1, first >> FANOUT_BITS, (end + SLOT_MASK) >> FANOUT_BITS)
        for batch in batched(parents, NODES_AT_ONCE):
            read = self._node_reader.read(level + 1, (ref for _, ref in batch))
            for parent_number, parent in batch:
                for slot, ref in read.get(parent, {}).items():
                    if first <= (number := parent_number << FANOUT_BITS | slot) < end:
                        yield number, ref
