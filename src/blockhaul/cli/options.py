"""The commands and their options. It imports next to nothing, so that --help is quick."""

from argparse import ArgumentParser

from blockhaul.cli.admin.options import add_connection_options
from blockhaul.cli.gateway_options import add_gateway_options
from blockhaul.cli.hub_options import add_hub_options
from blockhaul.cli.operator_options import add_operator_options
from blockhaul.cli.spoke_options import add_simulate_options, add_spoke_options
from blockhaul.cli.units import (
    parse_compression,
    parse_cpus,
    parse_duration,
    parse_iops,
    parse_percent,
    parse_rate,
    parse_size,
)

# For each command: what it does, and an example.
COMMANDS = {
    "init": ("create a repository", "-r s3://backups/site-a"),
    "backup": (
        "make a snapshot of volumes, files or a stream",
        "rbd:vms/db -r s3://backups/site-a",
    ),
    "restore": ("write a snapshot to a volume, a directory or stdout", "db@2026-03-01 db.img"),
    "export": ("serve a snapshot or a volume over NBD or NVMe/TCP", "db --nbd db.sock --writable"),
    "commit": ("make a snapshot of what was written to an export", "/srv/overlays/db"),
    "snapshots": ("list snapshots", "--stale 26h"),
    "ls": ("list the files of a snapshot", "home alice/mail"),
    "diff": ("show where two snapshots differ", "db@2026-03-01 db"),
    "stats": ("show what the repository holds", "--json"),
    "verify": ("check that snapshots can be restored", "--read-data=10%"),
    "forget": ("give up snapshots, by id or by rules", "--all --keep-daily 7 --keep-monthly 12"),
    "pin": ("keep snapshots from being forgotten", "db@2026-03-01"),
    "unpin": ("let pinned snapshots be forgotten again", "3fa4c2d1"),
    "prune": ("free the space of forgotten snapshots", "--max-unused 10%"),
    "repair": ("heal damage and rebuild the index", "--from s3://offsite/site-a"),
    "copy": ("copy snapshots to another repository", "--to s3://offsite/site-a"),
    "import": ("take over the backups of restic, Kopia or Cinder", "restic /srv/restic --list"),
    "run": ("back up, forget and prune as a profile says", "nightly --config profiles.toml"),
    "doctor": ("measure the source, the CPU and the store", "rbd:vms/db -r s3://backups/site-a"),
    "limit": ("show or change the limits of running jobs", "--all --limit-upload 20Mbit/s"),
    "untrack": ("remove blockhaul's snapshots and bitmaps from a source", "libvirt:db --all"),
    "fleet": ("look at and steer a hub: its spokes, policies and jobs", "status"),
    "gateway": (
        "serve a store over S3 to tenants with keys and limits of their own",
        "/srv/backups --tenants tenants.toml",
    ),
    "hub": ("schedule a fleet's backups, and serve its console", "--listen 127.0.0.1:8420"),
    "spoke": ("run a hub's jobs on this machine", "--config spoke.toml --token-file token"),
    "simulate": ("try a hub with simulated spokes", "--spokes 1000 --jobs 10000"),
    "operator": ("back up a Kubernetes cluster's PVCs and VMs", "--mover-image blockhaul:1"),
    "completion": ("print a script that completes commands in a shell", "bash"),
    "key add": ("add a password or key file", "--write-only --new-key-file agent.key"),
    "key list": ("list the keys", "--json"),
    "key passwd": ("replace the secret in use", "--new-password-file new.txt"),
    "key remove": ("remove a key", "3fa4c2d1"),
}
_SNAPSHOT_HELP = "an id or its prefix, a name (its newest snapshot), NAME@TIME, or latest"
_SOURCE_HELP = (
    "a file, device or directory, qcow2:PATH (or vmdk:, vhdx:), an NBD URI, rbd:POOL/IMAGE[@SNAP], "
    "qmp:SOCKET#NODE, libvirt:DOMAIN, lvm:VG/LV or ebs:SNAPSHOT-ID"
)
_TARGET_HELP = (
    "a file, device or directory, - for stdout, qcow2:PATH, an NBD URI, rbd:POOL/IMAGE, "
    "lvm:VG/LV or ebs:new"
)
_READERS = ("restore", "snapshots", "ls", "diff", "stats", "verify", "copy", "export", "key list")
_JOBS = ("backup", "restore", "verify", "prune", "repair", "copy", "run", "doctor")
_PERIODS = {
    "hourly": "hours",
    "daily": "days",
    "weekly": "weeks",
    "monthly": "months",
    "yearly": "years",
}


def add_options(parser: ArgumentParser, command: str) -> None:
    add = parser.add_argument
    match command:
        case "fleet":  # these may stand before it; `admin.arguments` parses the rest
            add_connection_options(parser)
            return
        case "gateway":
            add_gateway_options(parser)
            return
        case "hub":
            add_hub_options(parser)
            return
        case "spoke":
            add_spoke_options(parser)
            return
        case "simulate":
            add_simulate_options(parser)
            return
        case "operator":
            add_operator_options(parser)
            return
        case "completion":
            add("shell", choices=("bash", "zsh", "fish"), help="the shell that will read it")
            return
        case "init":
            add("--block-size", type=parse_size, metavar="SIZE", help="16K to 4M (default 256K)")
            tier = "of the data, such as STANDARD_IA, GLACIER or DEEP_ARCHIVE; metadata stays hot"
            add("--storage-class", metavar="CLASS", help=tier)
            lock = "keep objects from deletion for this long, with S3 Object Lock"
            add("--object-lock", type=parse_duration, metavar="DURATION", help=lock)
            add("--object-lock-mode", metavar="MODE", help="governance or compliance")
        case "backup":
            _add_backup(parser)
            _add_backup_settings(parser)
        case "restore":
            add("snapshot", metavar="SNAPSHOT", help=_SNAPSHOT_HELP)
            add("target", metavar="TARGET", help=_TARGET_HELP)
            add("--overwrite", action="store_true", help="change an existing target in place")
            add("--force-in-use", action="store_true", help="even if it is mounted or locked")
            salvage = "write all that is readable, list the rest, and exit 4 if there is any"
            add("--salvage", action="store_true", help=salvage)
            only = "only this file or directory of a tree or a disk; may be given more than once"
            add("--path", action="append", default=[], help=only)
        case "export":
            _add_export(parser)
            _add_servers(parser)
        case "commit":
            several = "as `export` named it; several must lie on members of one snapshot"
            add("overlays", metavar="OVERLAY", nargs="+", help=several)
            add("--name", help="of the new snapshot (default: that of the exported one)")
            add("--tag", action="append", default=[], help="may be given more than once")
            _add_compression(parser)
        case "ls":
            add("snapshot", metavar="SNAPSHOT", help=_SNAPSHOT_HELP)
            add(
                "path",
                metavar="PATH",
                nargs="?",
                help="from a tree's root; in a disk, /p1/etc or /VG/LV/etc",
            )
            add("-l", "--long", action="store_true", help="add modes, owners, sizes and times")
            add("-R", "--recursive", action="store_true", help="and all below it")
        case "snapshots":
            add("name", metavar="NAME", nargs="?", help="only those with this name")
            stale = "list the names with no snapshot this recent, and exit 1 if there is one"
            add("--stale", type=parse_duration, metavar="DURATION", help=stale)
            add("--forgotten", action="store_true", help="list those that are forgotten instead")
        case "stats":
            add("--cost", action="store_true", help="add what storing and using it costs")
            add("--prices", metavar="FILE", help="a TOML price table, in place of the built-in one")
        case "forget":
            _add_forget(parser)
        case "pin" | "unpin":
            add("snapshots", metavar="SNAPSHOT", nargs="+", help=_SNAPSHOT_HELP)
        case "prune":
            _add_prune(parser)
        case "repair":
            add("--from", dest="other", metavar="REPO", help="heal from this copy")
            source = "heal from the parts of this source that have not changed"
            add("--source", action="append", default=[], metavar="SOURCE", help=source)
            _add_secret(
                parser, "from-", "the copy's secret (or BLOCKHAUL_FROM_PASSWORD; default: the same)"
            )
        case "copy":
            add("snapshots", metavar="SNAPSHOT", nargs="*", help=f"{_SNAPSHOT_HELP} (default: all)")
            add("--to", dest="other", required=True, metavar="REPO", help="made by `init`")
            _add_secret(
                parser, "to-", "the copy's secret (or BLOCKHAUL_TO_PASSWORD; default: the same)"
            )
        case "import":
            _add_import(parser)
        case "run":
            add("profile", metavar="PROFILE", help="the name of a profile in the file")
            _add_config(parser)
            check = "check the profile, and say what it would do"
            add("--dry-run", action="store_true", help=check)
            _add_backup_settings(parser)
        case "doctor":
            add("source", metavar="SOURCE", nargs="?", help=_SOURCE_HELP)
            each = "how long to measure each part (default 3s)"
            add("--duration", type=parse_duration, metavar="DURATION", help=each)
            taken = "take the repository, limits and first source of this profile"
            add("--profile", metavar="PROFILE", help=taken)
            _add_config(parser)
            _add_compression(parser)
        case "limit":
            add("pid", metavar="PID", type=int, nargs="?", help="the job's process id")
            add("--all", action="store_true", help="change every job of yours on this machine")
            add("--cpus", type=parse_cpus, metavar="N", help="a count or a fraction of cores")
            _add_limits(parser)
        case "diff":
            add("old", metavar="SNAPSHOT", help=_SNAPSHOT_HELP)
            add("new", metavar="SNAPSHOT", help="the one to compare it with")
        case "verify":
            add("snapshot", metavar="SNAPSHOT", nargs="?", help=f"{_SNAPSHOT_HELP} (default: all)")
            share = "read the packs back: all with no value, or a share such as 10%% or 2/7"
            add("--read-data", metavar="SHARE", default=False, help=share)
            add("--against", metavar="SOURCE", help="compare with this source")
        case "untrack":
            add("source", metavar="SOURCE", help=_SOURCE_HELP)
            everyone = "those of every repository; the default if no repository is given"
            add("--all", action="store_true", help=everyone)
        case "key add":
            add("--write-only", action="store_true", help="it can back up, and cannot read data")
            add("--label", type=str, default="", help="shown by `key list`")
        case "key remove":
            add("key", metavar="ID", help="the key's id or its prefix")
    if command in ("key add", "key passwd"):
        _add_secret(parser, "new-", "new secret (or BLOCKHAUL_NEW_PASSWORD, or a prompt)")
    if command in ("restore", "ls", "diff", "verify", "export"):
        add("--member", metavar="NAME", help="one of the snapshot's members")
    if command in ("restore", "untrack", "key remove", "forget", "prune", "repair", "copy"):
        add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    if command in ("restore", "verify", "copy", "repair", "export", "commit"):
        _add_thawing(parser)
    if command in _READERS:
        add("--as-of", metavar="TIME", help="open a versioned bucket as it was at this local time")
    if command in (*_JOBS, "export", "commit"):
        _add_observing(parser)
        _add_resources(parser, command)
        _add_limits(parser)
    add("--json", action="store_true", help="print the result as one JSON document")
    add("-q", "--quiet", action="store_true", help="show no progress")
    if command != "limit":
        _add_repository(parser)
        _add_secret(parser, "", "secret (or BLOCKHAUL_PASSWORD, or a prompt)")


def _add_export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    either = (
        "a volume, as for `backup`, or else a snapshot; put snapshot: before a name that is a "
        "volume's too"
    )
    add("source", metavar="SNAPSHOT|SOURCE", nargs="?", help=either)
    writes = "take writes: for a snapshot into an overlay, and for a SOURCE in place"
    add("--writable", action="store_true", help=writes)
    overlay = "keep a snapshot's writes here (default: in the user's data directory)"
    add("--overlay", metavar="DIR", help=overlay)
    live = "fill this volume in the background, and send the writes there"
    add("--restore-to", metavar="TARGET", help=live)
    add("--overwrite", action="store_true", help="even if that target exists")
    add("--force-in-use", action="store_true", help="write to a volume that is mounted or locked")
    cache = "for the blocks of snapshots (default: a quarter of --memory)"
    add("--cache-size", type=parse_size, metavar="SIZE", help=cache)


def _add_servers(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("NBD").add_argument
    add("--nbd", metavar="HOST:PORT|SOCKET", help="serve NBD here; port 0 is any free one")
    add("--export-name", metavar="NAME", help="beside the default export")
    tls = "require TLS, with ca-cert.pem, server-cert.pem and server-key.pem from here"
    add("--tls-certificates", metavar="DIR", help=tls)
    add = parser.add_argument_group("NVMe/TCP").add_argument
    add("--nvme", metavar="HOST:PORT", help="serve NVMe/TCP here")
    add("--nqn", help="the subsystem's name (default: from the disk's identifier)")
    add("--block-size", type=parse_size, metavar="SIZE", help="512 (the default) or 4096")
    host = "admit only this host; may be repeated"
    add("--allow-host", action="append", default=[], metavar="NQN", help=host)
    add("--subsystems", metavar="FILE", help="serve all the disks of this TOML file")
    add = parser.add_argument_group("both").add_argument
    allow = "admit only this address or network; may be repeated"
    add("--allow", action="append", default=[], metavar="NETWORK", help=allow)
    add("--insecure", action="store_true", help="listen beyond loopback, open to anyone")
    add("--max-connections", type=int, metavar="N", help="default 64")
    stalled = "drop a client that stalls within a message for this long (default 30s)"
    add("--client-timeout", type=parse_duration, metavar="DURATION", help=stalled)


def _add_backup(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        metavar="SOURCE",
        nargs="*",
        default=[],
        help=f"{_SOURCE_HELP}, or - for stdin. Several make one snapshot",
    )
    printed = "back up what this shell command prints; if it fails, no snapshot is made"
    add("--command", dest="stream_command", metavar="COMMAND", help=printed)
    each = "make a snapshot of each match, as of 'rbd:POOL/*', 'libvirt:*' or '*.img'"
    add("--each", action="append", default=[], metavar="PATTERN", help=each)
    add("--name", help="what the snapshot is a backup of (default: HOST:ABSOLUTE-PATH)")
    add("--parent", metavar="SNAPSHOT", help="build on this one (default: the name's newest)")
    changed = 'read only these ranges: a JSON list of {"offset", "length"}, counted from --parent'
    add("--changed", metavar="EXTENTS.json", help=changed)


def _add_backup_settings(parser: ArgumentParser) -> None:
    """Each is empty unless it is given, so that a profile can fill it in."""
    add = parser.add_argument
    add("--jobs", type=int, metavar="N", help="how many of a pattern's matches at once (default 1)")
    add("--pre-command", metavar="COMMAND", help="run before the snapshot's instant; may abort it")
    add("--post-command", metavar="COMMAND", help="run after it, whatever happens")
    add("--tag", action="append", default=[], help="may be given more than once")
    left_out = "leave out of directories what fits this, in gitignore syntax; may be repeated"
    add("--exclude", action="append", default=[], metavar="PATTERN", help=left_out)
    add(
        "--exclude-file", action="append", default=[], metavar="FILE", help="a pattern on each line"
    )
    add(
        "--one-file-system", action="store_true", help="do not enter what is mounted in directories"
    )
    add("--rescan", action="store_true", help="read everything, whatever is said to have changed")
    _add_compression(parser)
    size = "16K to 4M (default: the parent's, or the repository's)"
    add("--block-size", type=parse_size, metavar="SIZE", help=size)
    ageing = "store scattered old blocks again, up to this share of the changes (default 10%%)"
    add("--ageing", type=parse_percent, metavar="SHARE", help=ageing)
    every = "how often to checkpoint (default: every 10s at first, slowing to every 5m)"
    add("--checkpoint-every", type=parse_duration, metavar="DURATION", help=every)


def _add_import(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tool", choices=("restic", "kopia", "cinder"), help="what made the old repository")
    add("location", metavar="LOCATION", help="a directory or s3://bucket/prefix; it is only read")
    add("snapshots", metavar="ID", nargs="*", help="an old id or its prefix (default: all)")
    disks = "make volumes of the files that fit this, such as '*.img'; may be repeated"
    add("--as-volume", action="append", default=[], metavar="GLOB", help=disks)
    add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    group = parser.add_argument_group("straight from the old repository, with none of blockhaul's")
    add = group.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="list its snapshots")
    add("--restore", nargs=2, metavar=("ID", "TARGET"), help="to a directory, or a volume's target")
    group.add_argument("--overwrite", action="store_true", help="change an existing target")
    group.add_argument("--force-in-use", action="store_true", help="even if mounted or locked")
    title = "the old repository's password (or BLOCKHAUL_IMPORT_PASSWORD, or a prompt)"
    add = parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
    add("--import-password-file", metavar="PATH", help="its first line is the password")
    add("--import-password-command", metavar="COMMAND", help="it prints the password")
    parser.set_defaults(import_key_file=None)
    _add_observing(parser)
    _add_resources(parser, "import")
    _add_limits(parser)


def _add_compression(parser: ArgumentParser) -> None:
    level = "auto (the default), off, or a zstd level from -7 to 19"
    parser.add_argument("--compression", type=parse_compression, metavar="LEVEL", help=level)


def _add_config(parser: ArgumentParser) -> None:
    where = (
        "the TOML file of profiles (or BLOCKHAUL_CONFIG; default: profiles.toml in "
        "~/.config/blockhaul, or else in /etc/blockhaul)"
    )
    parser.add_argument("--config", metavar="FILE", help=where)


def _add_forget(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("snapshots", metavar="ID", nargs="*", help="a snapshot's id or its prefix")
    add("--undo", action="store_true", help="bring these back, if they are not pruned yet")
    add = parser.add_argument_group("which snapshots the rules apply to").add_argument
    add("--name", action="append", default=[], metavar="GLOB", help="those with such a name")
    add("--tag", action="append", default=[], help="those with this tag")
    add("--all", action="store_true", help="all")
    add = parser.add_argument_group(
        "rules: for each name, what any of them keeps stays"
    ).add_argument
    add("--keep-last", type=int, metavar="N", help="the newest N")
    within = "those this close to the newest"
    add("--keep-within", type=parse_duration, metavar="DURATION", help=within)
    for rule, periods in _PERIODS.items():
        newest = f"the newest of each of the last N {periods} that have one"
        add(f"--keep-{rule}", type=int, metavar="N", help=newest)


def _add_prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    unused = "rewrite packs until unused data is at most this share of the rest (default 5%%)"
    add("--max-unused", type=parse_percent, metavar="SHARE", help=unused)
    grace = "leave what was forgotten this recently (default 3d)"
    add("--grace", type=parse_duration, metavar="DURATION", help=grace)
    add("--wait", action="store_true", help="wait for running backups, and not for the next prune")
    silence = "take a backup for dead after this long without a sign of life (default 40m)"
    add("--dead-after", type=parse_duration, metavar="DURATION", help=silence)
    add("--exclusive", action="store_true", help="your word that nothing else uses the repository")


def _add_resources(parser: ArgumentParser, command: str) -> None:
    add = parser.add_argument_group("resources").add_argument
    cpus = "a count, a fraction such as 0.5, or cores to pin to such as 0-3,8 (default: all)"
    add("--cpus", type=parse_cpus, metavar="N", help=cpus)
    memory = "at least 128M (default: 256M, and more past two cores)"
    add("--memory", type=parse_size, metavar="SIZE", help=memory)
    add("--background", action="store_true", help="take the lowest CPU and I/O priority")
    if command in ("backup", "restore", "copy", "import", "run"):
        spread = "spread the workers over N processes (default: as the GIL calls for)"
        add("--processes", type=int, metavar="N", help=spread)


def _add_limits(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("limits, such as 20MiB/s, 100Mbit/s or off").add_argument
    add("--limit-upload", type=parse_rate, metavar="RATE", help="to the repository")
    add("--limit-download", type=parse_rate, metavar="RATE", help="from the repository")
    add("--limit-read", type=parse_rate, metavar="RATE", help="from volumes")
    iops = "reads and writes of volumes a second, each of up to 256 KiB"
    add("--limit-iops", type=parse_iops, metavar="N", help=iops)


def _add_observing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("metrics").add_argument
    add("--metrics-listen", metavar="[HOST:]PORT", help="serve Prometheus metrics while it runs")
    add("--metrics-file", metavar="FILE", help="write them for node_exporter's textfile collector")
    add("--trace", metavar="FILE", help="write a timeline that Perfetto opens")


def _add_thawing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("archived data").add_argument
    add("--thaw-tier", metavar="TIER", help="expedited, standard (the default) or bulk")
    add("--thaw-days", type=int, metavar="N", help="how long thawed packs stay readable")
    add(
        "--no-wait", action="store_true", help="ask for the packs, and exit 1 if they are not ready"
    )


def _add_repository(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("repository").add_argument
    where = "a directory or s3://bucket/prefix (or BLOCKHAUL_REPOSITORY)"
    add("-r", "--repository", metavar="REPO", help=where)
    silence = "how long a connection may be silent (default 30s)"
    add("--timeout", type=parse_duration, metavar="DURATION", help=silence)
    patience = "how long to retry a request (default 5m, and 15m when throttled)"
    add("--retry-for", type=parse_duration, metavar="DURATION", help=patience)
    add(
        "--rdma", metavar="MODE", help="for payloads to and from S3: auto (default), require or off"
    )
    names = "only ofi-verbs or hipobj-rc-v2, or with no adapter, ofi-tcp or ofi-shm"
    add("--rdma-transport", metavar="NAME", help=names)
    add("--rdma-address", metavar="IP", help="of the local interface for RDMA")


def _add_secret(parser: ArgumentParser, prefix: str, title: str) -> None:
    add = parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
    add(f"--{prefix}password-file", metavar="PATH", help="its first line is the password")
    add(f"--{prefix}password-command", metavar="COMMAND", help="it prints the password")
    made = (
        "; generated if it does not exist"
        if prefix == "new-" or parser.prog.endswith("init")
        else ""
    )
    add(f"--{prefix}key-file", metavar="PATH", help=f"a file of random content{made}")
