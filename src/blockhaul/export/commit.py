"""Making a snapshot of overlays. It is a backup whose changes are known exactly."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from blockhaul.engine.backup import BackupOptions, BackupResult, backup
from blockhaul.engine.copy_plan import survey
from blockhaul.engine.files.stored import SnapshotTree
from blockhaul.engine.runs import extents_of, runs_of
from blockhaul.engine.thaw import Thawing, check_tier, needs_thawing, thaw
from blockhaul.export.binding import base_of
from blockhaul.export.grains import Grains
from blockhaul.export.layers import Layers
from blockhaul.export.on_demand import LEAST_CACHE, OnDemandVolume, explaining_losses
from blockhaul.export.overlay import Overlay, open_overlay
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Observer
from blockhaul.runtime.pool import Pool, batched
from blockhaul.stores.base import ArchivedError
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.file import FileVolume
from blockhaul.volumes.source import Capture, CapturedTree, CapturedVolume, Request, Source

_BLOCKS_AT_ONCE = 1024
_CACHE = 4 * LEAST_CACHE

_Upper = tuple[FileVolume, Grains]


def commit(
    repo: Repo,
    directories: Sequence[Path],
    options: BackupOptions,
    thawing: Thawing,
    observer: Observer,
) -> BackupResult:
    repo.keyring.require_reading("commit an overlay")
    check_tier(repo, thawing)
    if not directories:
        raise UsageError("there is nothing to commit; give an overlay")
    with contextlib.ExitStack() as stack:
        distinct = {os.path.realpath(each): each for each in directories}.values()
        overlays = [stack.enter_context(open_overlay(d, must_exist=True)) for d in distinct]
        base, layers = _bases(repo, overlays)
        source = _Overlaid(repo, base, layers)
        name = base.record.name if options.name is None else options.name
        options = replace(options, name=name, base=base, written=source.written(), ageing=0)
        if needs_thawing(repo):
            with explaining_losses(repo, base):
                thaw(repo, source.packs_under_edges(), thawing)
            with (
                contextlib.suppress(ArchivedError),
                repo.job.part(repo.job.budget, observer) as job,
            ):
                part = repo.for_job(job)
                return backup(part, [_Overlaid(part, base, layers)], options)
            # The backup could not build on the snapshot, or that has a tree, so more is read.
            with explaining_losses(repo, base):
                packs: set[PackId] = set()
                survey(NodeReader(repo), base, None, packs)
                thaw(repo, packs, thawing)
        return backup(repo, [source], options)


def _bases(repo: Repo, overlays: Sequence[Overlay]) -> tuple[StoredSnapshot, dict[str, _Upper]]:
    snapshots, by_member = {}, {}
    for overlay in overlays:
        assert overlay.record
        if target := overlay.record.target:
            raise UsageError(
                f"{overlay.label} is of a live restore, whose data is in {target}; let it end, "
                "and back that up"
            )
        snapshot, member, _ = base_of(repo, overlay.record, overlay.label)
        snapshots[snapshot.key.id] = snapshot
        by_member[member.name] = overlay.data(), overlay.grains()
    if len(snapshots) > 1 or len(by_member) < len(overlays):
        raise UsageError(
            "overlays are committed together only if they lie on different members of one "
            "snapshot; commit each by itself"
        )
    return next(iter(snapshots.values())), by_member


class _Overlaid(Source):
    """All members of a snapshot, with those overlays. It has no tokens: no source is like it."""

    def __init__(self, repo: Repo, base: StoredSnapshot, layers: Mapping[str, _Upper]) -> None:
        self.identity = base.record.source
        self._repo = repo
        self._base = base
        self._layers = layers

    def written(self) -> dict[str, list[Extent]]:
        """In whole blocks, which keeps the list short."""
        return {
            member.name: list(extents_of(_touched(member, grains), member.block_size, member.size))
            for member, grains in self._changed()
        }

    def packs_under_edges(self) -> Iterator[PackId]:
        """Those of the blocks that were written only in part."""
        for member, grains in self._changed():
            volume_map, size = MapReader(NodeReader(self._repo), member), member.block_size
            numbers = (
                number
                for extent in extents_of(_touched(member, grains), size, member.size)
                for run in runs_of(grains.missing(*extent), size)
                for number in run
            )
            for batch in batched(numbers, _BLOCKS_AT_ONCE):
                yield from (ref.pack for ref in volume_map.refs(0, batch).values())

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        repo, record = self._repo, self._base.record
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(Pool(repo.job, repo.job.budget.fetchers, "fetch"))
            volumes, trees = [], []
            for member in record.members:
                if member.kind != VOLUME:
                    tree = SnapshotTree(NodeReader(repo), member, pool)
                    trees.append(CapturedTree(member.name, tree))
                    continue
                volume: Volume = stack.enter_context(
                    OnDemandVolume(repo, self._base, member, _CACHE, reads_ahead=False)
                )
                if layers := self._layers.get(member.name):
                    volume = Layers(volume, *layers)
                volumes.append(CapturedVolume(member.name, volume))
            yield Capture(volumes, attachments=record.attachments, held=True, trees=trees)

    def _changed(self) -> Iterator[tuple[Member, Grains]]:
        members = self._base.record.members
        return ((m, self._layers[m.name][1]) for m in members if m.name in self._layers)


def _touched(member: Member, grains: Grains) -> Iterator[range]:
    written = (extent for extent, is_set in grains.runs(0, member.size) if is_set)
    return runs_of(written, member.block_size)
