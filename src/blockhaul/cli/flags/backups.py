"""The commands that make snapshots, or help with that."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag, Group
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import parse_cpus

_CONFIG = Flag(
    "--config FILE",
    "the TOML file of profiles (or BLOCKHAUL_CONFIG; default: profiles.toml in "
    "~/.config/blockhaul, or else in /etc/blockhaul)",
)
# None has a default, so that a profile can fill it in.
_SETTINGS = (
    Flag("--jobs N", "how many of a pattern's matches at once (default 1)"),
    Flag("--pre-command COMMAND", "run before the snapshot's instant; may abort it"),
    Flag("--post-command COMMAND", "run after it, whatever happens"),
    shared.TAG,
    Flag("--exclude PATTERN...", "leave out of directories what fits this, in gitignore syntax"),
    Flag("--exclude-file FILE...", "a pattern on each line"),
    Flag("--one-file-system", "do not enter what is mounted in directories"),
    Flag("--rescan", "read everything, whatever is said to have changed"),
    shared.COMPRESSION,
    Flag("--block-size SIZE", "16K to 4M (default: the parent's, or the repository's)"),
    Flag(
        "--ageing SHARE",
        "store scattered old blocks again, up to this share of the changes (default 10%)",
    ),
    Flag(
        "--checkpoint-every DURATION",
        "how often to checkpoint (default: every 10s at first, slowing to every 5m)",
    ),
)


def _check_backup(arguments: Namespace) -> None:
    if not (arguments.sources or arguments.each or arguments.stream_command):
        raise UsageError("give a SOURCE, --command COMMAND or --each PATTERN")
    if arguments.each and (arguments.stream_command or "-" in arguments.sources):
        raise UsageError("a stream is for one snapshot, and --each makes many")
    if arguments.each and (arguments.name or arguments.parent or arguments.changed):
        raise UsageError(
            "--name, --parent and --changed are for one snapshot, and --each makes many"
        )
    if arguments.jobs is not None and not arguments.each:
        raise UsageError("--jobs says how many of --each run at a time, so give both")


BACKUP = Command(
    "make a snapshot of volumes, files or a stream",
    "rbd:vms/db -r s3://backups/site-a",
    Flag(
        "[SOURCE...]",
        f"{shared.A_SOURCE}, or - for stdin. Several make one snapshot",
        dest="sources",
    ),
    Flag(
        "--command COMMAND",
        "back up what this shell command prints; if it fails, no snapshot is made",
        dest="stream_command",
    ),
    Flag(
        "--each PATTERN...",
        "make a snapshot of each match, as of 'rbd:POOL/*', 'libvirt:*' or '*.img'",
    ),
    Flag("--name NAME", "what the snapshot is a backup of (default: HOST:ABSOLUTE-PATH)"),
    Flag("--parent SNAPSHOT", "build on this one (default: the name's newest)"),
    Flag(
        "--changed FILE",
        'read only these ranges: a JSON list of {"offset", "length"}, counted from --parent',
    ),
    *_SETTINGS,
    *shared.job(has_processes=True),
    check=_check_backup,
    is_job=True,
)
RUN = Command(
    "back up, forget and prune as a profile says",
    "nightly --config profiles.toml",
    Flag("PROFILE", "the name of a profile in the file"),
    _CONFIG,
    Flag("--dry-run", "check the profile, and say what it would do"),
    *_SETTINGS,
    *shared.job(has_processes=True),
    is_job=True,
)


def _check_import(arguments: Namespace) -> None:
    if arguments.as_volume and (arguments.list or arguments.restore):
        raise UsageError("--as-volume is for an import; leave it out with --list or --restore")
    if arguments.restore and arguments.snapshots:
        raise UsageError("--restore takes one ID and a TARGET; give no other ID")
    if (arguments.overwrite or arguments.force_in_use) and not arguments.restore:
        raise UsageError("--overwrite and --force-in-use are for --restore; leave them out")


IMPORT = Command(
    "take over the backups of restic, Kopia or Cinder",
    "restic /srv/restic --list",
    Flag("TOOL", "restic, kopia or cinder", choices=("restic", "kopia", "cinder")),
    Flag("LOCATION", "a directory or s3://bucket/prefix; it is only read", dest="other"),
    Flag("[ID...]", "an old id or its prefix (default: all)", dest="snapshots"),
    Flag("--as-volume GLOB...", "make volumes of the files that fit this, such as '*.img'"),
    shared.DRY_RUN,
    Group(
        "straight from the old repository, with none of blockhaul's",
        Flag("--list", "list its snapshots"),
        Flag("--restore ID TARGET", "to a directory, or a volume's target"),
        exclusive=True,
    ),
    Group("with --restore", shared.OVERWRITE, shared.FORCE_IN_USE),
    Group(
        "the old repository's password (or BLOCKHAUL_IMPORT_PASSWORD, or a prompt)",
        *shared.password("import-"),
        exclusive=True,
    ),
    *shared.job(has_processes=True),
    check=_check_import,
    is_job=True,
)


def _check_doctor(arguments: Namespace) -> None:
    if arguments.config and not arguments.profile:
        raise UsageError("--config says where --profile is found, so give both")


DOCTOR = Command(
    "measure the source, the CPU and the store",
    "rbd:vms/db -r s3://backups/site-a",
    Flag("[SOURCE]", shared.A_SOURCE),
    Flag("--duration DURATION", "how long to measure each part (default 3s)"),
    Flag("--profile PROFILE", "take the repository, limits and first source of this profile"),
    _CONFIG,
    shared.COMPRESSION,
    *shared.job(),
    check=_check_doctor,
    is_job=True,
)
LIMIT = Command(
    "show or change the limits of running jobs",
    "--all --limit-upload 20Mbit/s",
    Flag("[PID]", "the job's process id"),
    Flag("--all", "change every job of yours on this machine"),
    Flag("--cpus N", "a count or a fraction of cores", read=parse_cpus),
    shared.LIMITS,
    shared.JSON,
    shared.QUIET,
)
UNTRACK = Command(
    "remove blockhaul's snapshots and bitmaps from a source",
    "libvirt:db --all",
    Flag("SOURCE", shared.A_SOURCE),
    Flag("--all", "those of every repository; the default if no repository is given"),
    shared.DRY_RUN,
    *shared.repository(),
)
