"""The commands that serve a disk, and keep what was written to it."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag, Group
from blockhaul.runtime.errors import UsageError


def _check_export(arguments: Namespace) -> None:
    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if (value := getattr(arguments, name)) is not False and value not in (None, []):
                raise UsageError(f"--{name.replace('_', '-')} {reason}")

    if bool(arguments.nbd) == bool(arguments.nvme):
        raise UsageError("give either --nbd HOST:PORT|SOCKET or --nvme HOST:PORT")
    if arguments.nbd:
        refuse("nqn block_size allow_host subsystems", "is for --nvme")
    else:
        refuse("export_name tls_certificates", "is for --nbd")
    if bool(arguments.source) == bool(arguments.subsystems):
        raise UsageError("give either a SNAPSHOT, a SOURCE or --subsystems FILE")
    if arguments.subsystems:
        one_disk = "member writable overlay restore_to nqn block_size allow_host"
        refuse(one_disk, "is for one disk; with --subsystems, say that in the file")


EXPORT = Command(
    "serve a snapshot or a volume over NBD or NVMe/TCP",
    "db --nbd db.sock --writable",
    Flag(
        "[SNAPSHOT|SOURCE]",
        "a volume, as for `backup`, or else a snapshot; put snapshot: before a name that is a "
        "volume's too",
        dest="source",
    ),
    shared.MEMBER,
    Flag("--writable", "take writes: for a snapshot into an overlay, and for a SOURCE in place"),
    Flag("--overlay DIR", "keep a snapshot's writes here (default: in the user's data directory)"),
    Flag("--restore-to TARGET", "fill this volume in the background, and send the writes there"),
    shared.OVERWRITE,
    shared.FORCE_IN_USE,
    Flag("--cache-size SIZE", "for the blocks of snapshots (default: a quarter of --memory)"),
    shared.AS_OF,
    Group(
        "NBD",
        Flag("--nbd HOST:PORT|SOCKET", "serve NBD here; port 0 is any free one"),
        Flag("--export-name NAME", "beside the default export"),
        Flag(
            "--tls-certificates DIR",
            "require TLS, with ca-cert.pem, server-cert.pem and server-key.pem from here",
        ),
    ),
    Group(
        "NVMe/TCP",
        Flag("--nvme HOST:PORT", "serve NVMe/TCP here"),
        Flag("--nqn NQN", "the subsystem's name (default: from the disk's identifier)"),
        Flag("--block-size SIZE", "512 (the default) or 4096"),
        Flag("--allow-host NQN...", "admit only this host"),
        Flag("--subsystems FILE", "serve all the disks of this TOML file"),
    ),
    Group(
        "both",
        Flag("--allow NETWORK...", "admit only this address or network"),
        Flag("--insecure", "listen beyond loopback, open to anyone"),
        Flag("--max-connections N", "default 64"),
        Flag(
            "--client-timeout DURATION",
            "drop a client that stalls within a message for this long (default 30s)",
        ),
    ),
    shared.THAWING,
    *shared.job(),
    check=_check_export,
    is_job=True,
)
COMMIT = Command(
    "make a snapshot of what was written to an export",
    "/srv/overlays/db",
    Flag(
        "OVERLAY...",
        "as `export` named it; several must lie on members of one snapshot",
        dest="overlays",
    ),
    Flag("--name NAME", "of the new snapshot (default: that of the exported one)"),
    shared.TAG,
    shared.COMPRESSION,
    shared.THAWING,
    *shared.job(),
    is_job=True,
)
