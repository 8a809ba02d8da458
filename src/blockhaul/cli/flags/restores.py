"""The commands that look at snapshots and get data back."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag
from blockhaul.runtime.errors import UsageError

RESTORE = Command(
    "write a snapshot to a volume, a directory or stdout",
    "db@2026-03-01 db.img",
    Flag("SNAPSHOT", shared.A_SNAPSHOT),
    Flag(
        "TARGET",
        "a file, device or directory, - for stdout, qcow2:PATH, an NBD URI, rbd:POOL/IMAGE, "
        "lvm:VG/LV or ebs:new",
    ),
    shared.OVERWRITE,
    shared.FORCE_IN_USE,
    Flag("--salvage", "write all that is readable, list the rest, and exit 4 if there is any"),
    Flag("--path PATH...", "only this file or directory of a tree or a disk"),
    shared.MEMBER,
    shared.DRY_RUN,
    shared.AS_OF,
    shared.THAWING,
    *shared.job(has_processes=True),
    is_job=True,
)


def _check_snapshots(arguments: Namespace) -> None:
    if arguments.forgotten and arguments.stale is not None:
        raise UsageError("--stale is about snapshots that are not forgotten; give one of the two")


REPOSITORIES = Command(
    "find the repositories in a bucket or a directory",
    "s3://backups",
    Flag("LOCATION", "a directory, s3://bucket or s3://bucket/prefix; no secret is needed"),
    shared.AS_OF,
    shared.JSON,
    *shared.PATIENCE,
)
SNAPSHOTS = Command(
    "list snapshots",
    "--stale 26h",
    Flag("[NAME]", "only those with this name"),
    Flag(
        "--stale DURATION",
        "list the names with no snapshot this recent, and exit 1 if there is one",
    ),
    Flag("--forgotten", "list those that are forgotten instead"),
    shared.AS_OF,
    *shared.repository(),
    check=_check_snapshots,
)
LS = Command(
    "list the files of a snapshot",
    "home alice/mail",
    Flag("SNAPSHOT", shared.A_SNAPSHOT),
    Flag("[PATH]", "from a tree's root; in a disk, /p1/etc or /VG/LV/etc"),
    Flag("-l --long", "add modes, owners, sizes and times"),
    Flag("-R --recursive", "and all below it"),
    shared.MEMBER,
    shared.AS_OF,
    *shared.repository(),
)
DIFF = Command(
    "show where two snapshots differ",
    "db@2026-03-01 db",
    Flag("SNAPSHOT", shared.A_SNAPSHOT, dest="old"),
    Flag("SNAPSHOT", "the one to compare it with", dest="new"),
    shared.MEMBER,
    shared.AS_OF,
    *shared.repository(),
)
