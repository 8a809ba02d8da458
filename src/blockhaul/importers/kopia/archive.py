"""A Kopia repository as an Archive."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from blockhaul.importers.base import Archive, ForeignSnapshot, Node, Piece
from blockhaul.importers.kopia.contents import Contents
from blockhaul.importers.kopia.directories import Handle, read_directory, to_node
from blockhaul.importers.kopia.manifests import Manifest, read_manifests
from blockhaul.importers.kopia.objects import Objects
from blockhaul.importers.kopia.parsing import damaged, nanoseconds, parse
from blockhaul.importers.kopia.velero import find_device
from blockhaul.runtime.errors import DamageError


class KopiaArchive(Archive):
    def __init__(self, repository_id: str, contents: Contents) -> None:
        self.id = repository_id
        self._contents = contents
        self._objects = Objects(contents)

    def snapshots(self, on_damage: Callable[[DamageError], None]) -> Sequence[ForeignSnapshot]:
        found = []
        for name, data in read_manifests(self._contents, on_damage).items():
            try:
                manifest = parse(data, Manifest, "manifest")
                if not manifest.incomplete:
                    found.append(self._snapshot(name, manifest))
            except DamageError as error:
                on_damage(DamageError(f"snapshot {name!r}: {error}"))
        return sorted(found, key=lambda snapshot: (snapshot.time, snapshot.id))

    def root(self, snapshot: ForeignSnapshot) -> Node:
        return cast(Node, snapshot.handle)

    def children(self, directory: Node) -> Sequence[Node]:
        entries = read_directory(self._objects, cast(Handle, directory.handle).object_id)
        return [to_node(self._objects, entry) for entry in entries]

    def pieces(self, file: Node) -> Iterator[Piece]:
        object_id, length = cast(Handle, file.handle)
        return self._objects.pieces(object_id, length, file.size)

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        return self._objects.read(pieces)

    def _snapshot(self, name: str, manifest: Manifest) -> ForeignSnapshot:
        entry = manifest.root_entry
        if not entry or entry.type not in ("d", "f"):
            raise damaged("manifest", "its root is neither a directory nor a file")
        device = find_device(self._objects, manifest, entry)
        root = device or to_node(self._objects, entry)
        tree_size = entry.summ.size if entry.summ else None
        # As they are given to `kopia snapshot create --tags`.
        tags = (f"{k.removeprefix('tag:')}:{v}" for k, v in (manifest.tags or {}).items())
        return ForeignSnapshot(
            id=name,
            time=nanoseconds(manifest.start_time, "manifest"),
            host=manifest.source.host,
            paths=(manifest.source.path,),
            tags=tuple(sorted(tags)),
            size=root.size if device or entry.type == "f" else tree_size,
            is_volume=device is not None,
            handle=root,
        )
