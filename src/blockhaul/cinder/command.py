"""`blockhaul-cinder`, which runs beside cinder-backup with the same configuration."""

import argparse
import contextlib
import errno
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from blockhaul import __version__
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.units import counted

_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "blockhaul-cinder",
        description="Move the backups of Cinder's own drivers into blockhaul. Run it as\n"
        "cinder-backup's user, on a host whose backup_driver is blockhaul's.",
        epilog="example:\n  blockhaul-cinder migrate --dry-run",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = made.add_argument
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("command", choices=["migrate"], help="the only one")
    add("backups", metavar="BACKUP", nargs="*", help="ids (default: all of the old drivers')")
    add("--config-file", action="append", metavar="FILE", help="default: where Cinder looks")
    add("--config-dir", action="append", metavar="DIR", help="as for cinder-backup")
    add("--scratch", metavar="DIR", help="with room for one volume's data (default: TMPDIR)")
    add("--dry-run", action="store_true", help="only list the backups")
    return made


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_intermixed_args(argv)
    try:
        _start_cinder(arguments)
        return _migrate(arguments)
    except KeyboardInterrupt:
        print("error: interrupted; every backup is whole, and a rerun goes on", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("BLOCKHAUL_DEBUG"):
            raise
        print(f"error: {_reason(error)}", file=sys.stderr)
        return _WRONG_USAGE if isinstance(error, UsageError) else _FAILED


def _reason(error: Exception) -> str:
    if isinstance(error, BlockhaulError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}; give a --scratch with room for the volume's data"
    return f"{type(error).__name__}: {error}; BLOCKHAUL_DEBUG=1 shows where it happened"


def _start_cinder(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("cinder") is None:
        raise UsageError("Cinder is not installed here; install blockhaul[cinder] beside it")
    if arguments.scratch and not os.access(arguments.scratch, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {arguments.scratch}; give another --scratch")
    warnings.simplefilter("ignore")  # of Cinder's dependencies
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.getLogger("blockhaul").setLevel(logging.WARNING)
    from cinder import objects

    objects.register_all()
    from cinder.common.config import CONF
    from oslo_config import cfg

    files = [f"--config-file={each}" for each in arguments.config_file or ()]
    try:
        CONF(files + [f"--config-dir={each}" for each in arguments.config_dir or ()], "cinder")
    except cfg.Error as error:
        raise UsageError(f"{error}; check --config-file") from None
    if os.path.isdir(state := CONF.state_path) and os.geteuid() == 0 != os.stat(state).st_uid:
        raise UsageError(
            f"cinder-backup could not use the files that root writes; run this as {state}'s owner"
        )


def _migrate(arguments: argparse.Namespace) -> int:
    from cinder import coordination
    from oslo_config import cfg

    from blockhaul.cinder import DRIVER_NAME, rows
    from blockhaul.cinder.driver import ENGINE
    from blockhaul.cinder.messages import Check
    from blockhaul.cinder.migration import Migration, old_backups

    if cfg.CONF.backup_driver != DRIVER_NAME:
        raise UsageError(
            f"backup_driver is {cfg.CONF.backup_driver}, which could not read the moved backups; "
            f"set it to {DRIVER_NAME} and restart cinder-backup first, or check --config-file"
        )
    chosen, wanted = old_backups(), {each.lower() for each in arguments.backups}
    for backup_id in sorted(wanted - {row.id for row, _ in chosen}):
        if not ((row := rows.current(backup_id)) and rows.kept_by(row)):  # or else it has moved
            raise UsageError(f"no old driver has a backup {backup_id!r}; --dry-run lists them")
    chosen = [each for each in chosen if not wanted or each[0].id in wanted]
    migration = Migration(ENGINE, arguments.scratch)
    if arguments.dry_run:
        for backup_id in (unfinished := migration.unfinished()):
            print(f"{backup_id}  an earlier run may not have deleted its old data")
        for row, driver in chosen:
            kind = driver.split(".")[-2]
            print(f"{row.id}  volume {row.volume_id}  {row.size} GiB  {row.status}  {kind}")
        left = {*unfinished, *(row.id for row, _ in chosen)}
        print(f"{counted(len(left), 'backup')} to move")
        return 0
    coordination.COORDINATOR.start()  # the NFS driver mounts under a lock
    with contextlib.closing(_Report()) as report:
        ENGINE.run(Check(may_create=False))
        for backup_id in migration.unfinished():
            report.attempt(backup_id, migration.finish, backup_id)
        for row, driver in chosen:
            report.attempt(row.id, migration.move, row, driver)
    return _FAILED if report.failed else 0


class _Report:
    """A backup that fails stops no other."""

    def __init__(self) -> None:
        self.moved = self.failed = 0

    def attempt(self, backup_id: str, step: Callable[..., str | None], *arguments: object) -> None:
        try:
            if outcome := step(*arguments):
                self.moved += 1
                print(f"moved {backup_id}: {outcome}", flush=True)
        except Exception as error:
            if os.environ.get("BLOCKHAUL_DEBUG"):
                raise
            self.failed += 1
            print(f"error: backup {backup_id}: {_reason(error)}", file=sys.stderr)

    def close(self) -> None:
        print(f"moved {counted(self.moved, 'backup')}; {self.failed} failed")
