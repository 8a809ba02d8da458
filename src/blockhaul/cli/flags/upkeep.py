"""The commands that make a repository, and keep it whole and small."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag, Group
from blockhaul.runtime.errors import UsageError

INIT = Command(
    "create a repository",
    "-r s3://backups/site-a",
    Flag("--block-size SIZE", "16K to 4M (default 256K)"),
    Flag(
        "--storage-class CLASS",
        "of the data, such as STANDARD_IA, GLACIER or DEEP_ARCHIVE; metadata stays hot",
    ),
    Flag("--object-lock DURATION", "keep objects from deletion for this long, with S3 Object Lock"),
    Flag(
        "--object-lock-mode MODE", "governance or compliance", choices=("governance", "compliance")
    ),
    *shared.repository(is_new=True),
)
STATS = Command(
    "show what the repository holds",
    "--cost",
    Flag("--cost", "add what storing and using it costs"),
    Flag("--prices FILE", "a TOML price table, in place of the built-in one"),
    shared.AS_OF,
    *shared.repository(),
)


def _check_verify(arguments: Namespace) -> None:
    if arguments.member and not arguments.against:
        raise UsageError("--member says what --against is compared with, so give both")


VERIFY = Command(
    "check that snapshots can be restored",
    "--read-data=10%",
    Flag("[SNAPSHOT]", f"{shared.A_SNAPSHOT} (default: all)"),
    Flag(
        "--read-data SHARE",
        "read the packs back: all with no value, or a share such as 10% or 2/7",
        read=str,
        default=False,
    ),
    Flag("--against SOURCE", "compare with this source"),
    shared.MEMBER,
    shared.AS_OF,
    shared.THAWING,
    *shared.job(),
    check=_check_verify,
    is_job=True,
)
_PERIODS = {
    "hourly": "hours",
    "daily": "days",
    "weekly": "weeks",
    "monthly": "months",
    "yearly": "years",
}
FORGET = Command(
    "give up snapshots, by id or by rules",
    "--all --keep-daily 7 --keep-monthly 12",
    Flag("[ID...]", "a snapshot's id or its prefix", dest="snapshots"),
    Flag("--undo", "bring these back, if they are not pruned yet"),
    shared.DRY_RUN,
    Group(
        "which snapshots the rules apply to",
        Flag("--name GLOB...", "those with such a name"),
        Flag("--tag TAG...", "those with this tag"),
        Flag("--all", "all"),
    ),
    Group(
        "rules: for each name, what any of them keeps stays",
        Flag("--keep-last N", "the newest N"),
        Flag("--keep-within DURATION", "those this close to the newest"),
        *(
            Flag(f"--keep-{rule} N", f"the newest of each of the last N {periods} that have one")
            for rule, periods in _PERIODS.items()
        ),
    ),
    *shared.repository(),
)
_SNAPSHOTS = Flag("SNAPSHOT...", shared.A_SNAPSHOT, dest="snapshots")
PIN = Command(
    "keep snapshots from being forgotten", "db@2026-03-01", _SNAPSHOTS, *shared.repository()
)
UNPIN = Command(
    "let pinned snapshots be forgotten again", "3fa4c2d1", _SNAPSHOTS, *shared.repository()
)
PRUNE = Command(
    "free the space of forgotten snapshots",
    "--max-unused 10%",
    Flag(
        "--max-unused SHARE",
        "rewrite packs until unused data is at most this share of the rest (default 5%)",
    ),
    Flag("--grace DURATION", "leave what was forgotten this recently (default 3d)"),
    Flag("--wait", "wait for running backups, and not for the next prune"),
    Flag(
        "--dead-after DURATION",
        "take a backup for dead after this long without a sign of life (default 40m)",
    ),
    Flag("--exclusive", "your word that nothing else uses the repository"),
    shared.DRY_RUN,
    *shared.job(),
    is_job=True,
)
REPAIR = Command(
    "heal damage and rebuild the index",
    "--from s3://offsite/site-a",
    Flag("--from REPO", "heal from this copy", dest="other"),
    Flag("--source SOURCE...", "heal from the parts of this source that have not changed"),
    shared.DRY_RUN,
    shared.secret("the copy's secret (or BLOCKHAUL_FROM_PASSWORD; default: the same)", "from-"),
    shared.THAWING,
    *shared.job(),
    is_job=True,
)
COPY = Command(
    "copy snapshots to another repository",
    "--to s3://offsite/site-a",
    Flag("[SNAPSHOT...]", f"{shared.A_SNAPSHOT} (default: all)", dest="snapshots"),
    Flag("--to REPO", "made by `init`", dest="other", required=True),
    shared.DRY_RUN,
    shared.AS_OF,
    shared.secret("the copy's secret (or BLOCKHAUL_TO_PASSWORD; default: the same)", "to-"),
    shared.THAWING,
    *shared.job(has_processes=True),
    is_job=True,
)
