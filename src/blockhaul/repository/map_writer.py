"""Building a volume map from its leaves, in order, sharing every node that equals its parent's."""

import copy
from collections import defaultdict
from collections.abc import Container

from blockhaul.repository.blobs import Ref
from blockhaul.repository.compression import Compressor
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader
from blockhaul.repository.maps import (
    FANOUT,
    FANOUT_BITS,
    LEAF,
    SLOT_MASK,
    Children,
    Node,
    encode_node,
)
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.repo import Repo


class MapWriter:
    """With `inherit`, leaves that are not set stay as in `parent`. Without it they are absent."""

    def __init__(
        self,
        repo: Repo,
        packs: PackWriter,
        top_level: int,
        parent: MapReader | None,
        *,
        inherit: bool,
        unusable: Container[Ref],
    ) -> None:
        self._packs = packs
        self._top_level = top_level
        self._parent = parent
        self._inherit = inherit
        self._unusable = unusable
        self._hash_key = repo.keyring.hash_key("node")
        self._compressor = Compressor("auto")
        # For each level, the nodes not yet in a node above, grouped by that node. They are held
        # back so that inner nodes are written together, and can be fetched together.
        self._pending: defaultdict[int, dict[int, dict[int, Ref | None]]] = defaultdict(dict)
        if inherit and parent and parent.top_level < top_level:
            self._set(parent.top_level, 0, parent.member.top)

    def set_leaf(self, number: int, children: Children, old: Node | None) -> None:
        self._set(LEAF, number, self._write(LEAF, children, old))

    def preview(self, last_leaf: int) -> Ref | None:
        """The top of a map with the leaves set so far, and the parent's after `last_leaf`."""
        fork = copy.copy(self)
        fork._pending = defaultdict(dict)
        for level, groups in self._pending.items():
            fork._pending[level] = {number: dict(slots) for number, slots in groups.items()}
        if self._parent and not self._inherit:
            for level in range(LEAF, self._top_level):
                above, on_path = divmod(last_leaf >> (level - LEAF) * FANOUT_BITS, FANOUT)
                for old in self._parent.nodes(level + 1, [above]).values():
                    later = {slot: ref for slot, ref in old.children.items() if slot > on_path}
                    fork._pending[level].setdefault(above, {}).update(later)
        return fork.finish()

    def rebase(self, parent: MapReader) -> None:
        """Go on from the map that `preview` gave."""
        self._parent = parent

    def finish(self) -> Ref | None:
        """The top node, or None for a volume of zeros."""
        for level in range(LEAF, self._top_level):
            self._raise_level(level)
        tops = self._pending[self._top_level].get(0, {})
        if 0 not in tops and self._inherit and self._parent:
            return self._parent.refs(self._top_level, [0]).get(0)
        return tops.get(0)

    def _set(self, level: int, number: int, ref: Ref | None) -> None:
        groups, above = self._pending[level], number >> FANOUT_BITS
        if above not in groups and len(groups) == NODES_AT_ONCE and level < self._top_level:
            self._raise_level(level)
        groups.setdefault(above, {})[number & SLOT_MASK] = ref

    def _raise_level(self, level: int) -> None:
        groups = self._pending[level]
        olds = self._parent.nodes(level + 1, groups) if self._parent else {}
        for number, updates in groups.items():
            old = olds.get(number)
            merged = {**old.children, **updates} if old and self._inherit else updates
            children = {slot: ref for slot, ref in merged.items() if ref}
            self._set(level + 1, number, self._write(level + 1, children, old))
        groups.clear()

    def _write(self, level: int, children: Children, old: Node | None) -> Ref | None:
        if not children:
            return None
        if old and old.children == children and old.ref not in self._unusable:
            return old.ref
        node_id, plain = encode_node(self._hash_key, level, children)
        with self._packs.lane() as lane:
            return lane.add(node_id, *self._compressor.compress(plain))[0]
