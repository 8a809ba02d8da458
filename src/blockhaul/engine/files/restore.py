"""Restoring a member that is a tree or a stream."""

from pathlib import Path
from typing import BinaryIO

from blockhaul.engine.files.in_order import write_stream, write_tar, write_target
from blockhaul.engine.files.selection import Selection
from blockhaul.engine.files.to_directory import DirectoryRestore
from blockhaul.engine.own_objects import refuse_to_delete_repository
from blockhaul.engine.restore_member import RestoreRun
from blockhaul.repository.snapshots import TREE, Member
from blockhaul.volumes.backend import Target


class TreeRestore:
    def __init__(self, run: RestoreRun, member: Member) -> None:
        self.member = member
        self._run = run
        self._selection = Selection(run, member)

    def to_directory(self, directory: Path) -> None:
        if self._run.delete:
            refuse_to_delete_repository(self._run.repo, directory)
        if self._run.rules.dry_run:
            self._selection.rehearse()
        else:
            DirectoryRestore(self._run, self._selection, directory).run()
            self._selection.lose_later_names()

    def to_target(self, target: Target) -> None:
        """For a stream."""
        if self._run.rules.dry_run:
            self._selection.rehearse()
        else:
            write_target(self._run.repo.job, self._selection, target)

    def to_stream(self, stream: BinaryIO | None) -> None:
        """With no stream, only count."""
        if stream is None:
            self._selection.rehearse()
        else:
            write = write_tar if self.member.kind == TREE else write_stream
            write(self._run.repo.job, self._selection, stream)
            self._selection.lose_later_names()
