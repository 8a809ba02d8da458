"""Listing and restoring the files inside a snapshot's disk. Only what they need is fetched."""

import contextlib
import os
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from blockhaul.engine.files.browse import File, described
from blockhaul.engine.files.selection import outermost, tree_path
from blockhaul.engine.files.tree_writer import DirectoryWriter
from blockhaul.engine.restore_member import RestoreRun
from blockhaul.engine.thaw import needs_thawing
from blockhaul.export.on_demand import LEAST_CACHE, OnDemandVolume
from blockhaul.filesystems.browser import Browser
from blockhaul.filesystems.layout import Layout
from blockhaul.filesystems.tree import DiskTree, content_of
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot
from blockhaul.runtime.buffers import MIB, Bytes, allocate
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.stores.base import ArchivedError
from blockhaul.trees.base import Dense, Item, is_made_up
from blockhaul.trees.tar import TAR_END, tar_parts
from blockhaul.trees.target import Described
from blockhaul.volumes.base import Volume, WritableVolume
from blockhaul.volumes.destination import Destination, Output, open_stream
from blockhaul.volumes.locator import backend_of, local_path
from blockhaul.volumes.target import check_directory, is_stream, make_directory


def list_in_disk(
    repo: Repo, snapshot: StoredSnapshot, member: Member, path: bytes, *, recursive: bool
) -> Iterator[File]:
    """What a directory holds, or else the path itself."""
    with _browsing(repo, snapshot, member) as browser:
        top = browser.trail(path)[-1]
        if not top.is_directory:
            entries = iter([top])
        else:
            entries = islice(browser.walk(top), 1, None) if recursive else browser.children(top)
        yield from (described(cast(Described, entry.node.item)) for entry in entries)
        browser.finish("listed")


def restore_from_disk(run: RestoreRun, member: Member, destination: Destination) -> None:
    job, rules = run.repo.job, run.rules
    if run.salvage:
        raise UsageError("--salvage is for all of a disk; leave it out, or leave --path out")
    if isinstance(destination, WritableVolume) or (
        isinstance(destination, str | os.PathLike) and backend_of(destination)
    ):
        raise UsageError("files are restored to a directory, or as tar to -; give one of those")
    path = Path(local_path(destination)) if isinstance(destination, str | os.PathLike) else None
    if is_directory := path is not None and not is_stream(path, rules):
        check_directory(path, rules)
    with _browsing(run.repo, run.snapshot, member) as browser:
        tree = DiskTree(job, browser, outermost(map(tree_path, run.paths)))
        job.begin(member.name, 0)
        if rules.dry_run:
            files = (item for item in _items(job, tree) if _has_content(item))
            job.count(written=sum(content_of(item).data_size() for item in files))
            browser.finish("readable")
        elif path is None:
            _to_tar(job, browser, tree, cast(BinaryIO, destination))
        elif is_directory:
            make_directory(path)
            pool = Pool(job, job.budget.fetchers, "fetch")
            DirectoryWriter(job, tree, path, tree.above).run(pool, browser.refuse)
            browser.finish("restored")
        else:
            with open_stream(path) as stream:
                _to_tar(job, browser, tree, stream)


@contextlib.contextmanager
def _browsing(repo: Repo, snapshot: StoredSnapshot, member: Member) -> Iterator[Browser]:
    repo.keyring.require_reading("read the files in a disk")
    with contextlib.ExitStack() as stack:

        def opened(disk: Member) -> Volume:
            # Its reading ahead would run on into other files. The tree knows where each ends.
            size = repo.job.budget.total // 8 if disk is member else LEAST_CACHE
            volume = OnDemandVolume(repo, snapshot, disk, size, reads_ahead=False)
            return stack.enter_context(volume)

        def others() -> Iterator[Volume]:
            disks = (each for each in snapshot.record.members if each.kind == VOLUME)
            return (opened(disk) for disk in disks if disk.name != member.name)

        layout = Layout(opened(member), others, repo.job.warn)
        try:
            yield Browser(repo.job, layout, member.name, snapshot.key.time)
        except ArchivedError as error:
            if not needs_thawing(repo):
                raise
            raise ArchivedError(
                "the disk is frozen in an archive class, and each read of it names the next; thaw "
                "all of it with `blockhaul export` or `blockhaul restore`, and run this again"
            ) from error


def _items(job: Job, tree: DiskTree) -> Iterator[Item]:
    for item in tree.walk(job, lambda path, cause: None):
        if not (item.path in tree.above or is_made_up(item.path, item.device)):
            yield item


def _has_content(item: Item) -> bool:
    return stat.S_ISREG(item.mode) and item.link in (None, item.path)


def _to_tar(job: Job, browser: Browser, tree: DiskTree, stream: BinaryIO) -> None:
    """After a failure it has no end marker."""
    output, buffer = Output(job, stream), allocate(MIB)

    def first_name(entry: Described) -> bytes | None:
        link = cast(Item, entry).link
        return None if link == entry.path else link

    def content(entry: Described) -> Iterator[Bytes]:
        with tree.open(cast(Item, entry)) as opened, Dense(opened) as dense:
            while count := dense.fill(buffer):
                yield buffer[:count]

    def write(data: Bytes) -> None:
        job.count(written=len(data))
        job.advance(len(data))
        output.write(data)

    entries = cast(Iterator[Described], _items(job, tree))
    # Closing it ends the threads that read a file ahead.
    with contextlib.closing(tar_parts(entries, first_name, content, job.warn)) as parts:
        for part in parts:
            write(part)
    output.flush()
    browser.finish("in the stream")
    write(TAR_END)
    output.flush()
