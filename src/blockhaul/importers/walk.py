"""Walking another tool's tree. Whatever it holds, the paths are distinct and stay inside."""

import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace

from blockhaul.importers.base import Archive, Node
from blockhaul.runtime.lru import Lru
from blockhaul.trees.base import OnProblem, shown
from blockhaul.trees.walk import MAX_PATH

MAX_DEPTH = 2048
_CACHED_NODES = 100_000


def walk(archive: Archive, root: Node, on_problem: OnProblem) -> Iterator[tuple[bytes, Node]]:
    """In the order of `sort_key`."""
    stack = [(b"", iter([(b"", root)]))]
    while stack:
        prefix, rest = stack[-1]
        if (entry := next(rest, None)) is None:
            stack.pop()
            continue
        name, node = entry
        path = prefix + name
        if len(path) > MAX_PATH or len(stack) > MAX_DEPTH + 1:
            on_problem(path[:MAX_PATH], "its path is too long or too deep, so it was left out")
        elif stat.S_ISLNK(node.mode) and (not node.target or 0 in node.target):
            on_problem(path, "no link can have its target, so it was left out")
        else:
            if path and name != node.name:
                why = "another entry has too" if _plain(node.name) == node.name else "is not valid"
                on_problem(path, f"it was renamed from '{shown(node.name)}', which {why}")
            yield path, _with_valid_xattrs(path, node, on_problem)
            if stat.S_ISDIR(node.mode):
                below = sorted(named(archive.children(node)).items())
                stack.append((path + b"/" if path else b"", iter(below)))


def named(nodes: Sequence[Node]) -> dict[bytes, Node]:
    """Each under a file name of its own. Kopia makes one name of several that are not UTF-8."""
    found: dict[bytes, Node] = {}
    others = []
    for node in nodes:
        if node.name in found or _plain(node.name) != node.name:
            others.append(node)
        else:
            found[node.name] = node
    counts: dict[bytes, int] = {}
    for node in others:
        name = plain = _plain(node.name)
        while name in found:
            counts[plain] = counts.get(plain, 1) + 1
            name = b"%b~%d" % (plain, counts[plain])
        found[name] = node
    return found


class Finder:
    """Looks up the paths that `walk` gives. Those in walking order read each directory once."""

    def __init__(self, archive: Archive, root: Node) -> None:
        self._archive = archive
        self._root = root
        self._directories: Lru[bytes, dict[bytes, Node]] = Lru(
            _CACHED_NODES, lambda nodes: min(len(nodes) + 1, _CACHED_NODES // 4)
        )

    def find(self, path: bytes) -> Node | None:
        node, reached = self._root, b""
        for name in path.split(b"/") if path else ():
            if not stat.S_ISDIR(node.mode):
                return None
            if (nodes := self._directories.get(reached)) is None:
                self._directories.put(reached, nodes := named(self._archive.children(node)))
            if name not in nodes:
                return None
            node, reached = nodes[name], reached + b"/" + name
        return node


def _plain(name: bytes) -> bytes:
    if name in (b"", b".", b".."):
        return name.replace(b".", b"%2E") or b"%"
    return name.replace(b"/", b"%2F").replace(b"\0", b"%00")


def _with_valid_xattrs(path: bytes, node: Node, on_problem: OnProblem) -> Node:
    if all(name and 0 not in name for name in node.xattrs):
        return node
    on_problem(path, "an xattr with no valid name was left out")
    return replace(node, xattrs={k: v for k, v in node.xattrs.items() if k and 0 not in k})
