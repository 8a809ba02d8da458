"""Flags that several commands have."""

from blockhaul.cli.flags.kinds import Flag, Group
from blockhaul.runtime.units import parse_cpus, parse_iops

A_SNAPSHOT = "an id or its prefix, a name (its newest snapshot), NAME@TIME, or latest"
A_SOURCE = (
    "a file, device or directory, qcow2:PATH (or vmdk:, vhdx:), an NBD URI, rbd:POOL/IMAGE[@SNAP], "
    "qmp:SOCKET#NODE, libvirt:DOMAIN, lvm:VG/LV or ebs:SNAPSHOT-ID"
)

JSON = Flag("--json", "print the result as one JSON document")
QUIET = Flag("-q --quiet", "show no progress")
DRY_RUN = Flag("--dry-run", "say what would be done, and change nothing")
MEMBER = Flag("--member NAME", "one of the snapshot's members")
TAG = Flag("--tag TAG...", "of the new snapshot")
OVERWRITE = Flag("--overwrite", "change an existing target in place")
FORCE_IN_USE = Flag("--force-in-use", "write to a volume that is mounted or locked")
AS_OF = Flag("--as-of TIME", "open a versioned bucket as it was at this local time")
COMPRESSION = Flag("--compression LEVEL", "auto (the default), off, or a zstd level from -7 to 19")

THAWING = Group(
    "archived data",
    Flag(
        "--thaw-tier TIER",
        "expedited, standard (the default) or bulk",
        choices=("expedited", "standard", "bulk"),
    ),
    Flag("--thaw-days N", "how long thawed packs stay readable"),
    Flag("--no-wait", "ask for the packs, and exit 1 if they are not ready"),
)
LIMITS = Group(
    "limits, such as 20MiB/s, 100Mbit/s or off",
    Flag("--limit-upload RATE", "to the repository"),
    Flag("--limit-download RATE", "from the repository"),
    Flag("--limit-read RATE", "from volumes"),
    Flag(
        "--limit-iops N",
        "reads and writes of volumes a second, each of up to 256 KiB",
        read=parse_iops,
    ),
)
_RESOURCES = (
    Flag(
        "--cpus N",
        "a count, a fraction such as 0.5, or cores to pin to such as 0-3,8 (default: all)",
        read=parse_cpus,
    ),
    Flag("--memory SIZE", "at least 128M (default: 256M, and more past two cores)"),
    Flag("--background", "take the lowest CPU and I/O priority"),
)
_PROCESSES = Flag(
    "--processes N", "spread the workers over N processes (default: as the GIL calls for)"
)
_METRICS = Group(
    "metrics",
    Flag("--metrics-listen [HOST:]PORT", "serve Prometheus metrics while it runs"),
    Flag("--metrics-file FILE", "write them for node_exporter's textfile collector"),
    Flag("--trace FILE", "write a timeline that Perfetto opens"),
)
PATIENCE = (
    Flag("--timeout DURATION", "how long a connection may be silent (default 30s)"),
    Flag(
        "--retry-for DURATION", "how long to retry a request (default 5m, and 15m when throttled)"
    ),
)
_STORE = Group(
    "repository",
    Flag("-r --repository REPO", "a directory or s3://bucket/prefix (or BLOCKHAUL_REPOSITORY)"),
    *PATIENCE,
    Flag(
        "--rdma MODE",
        "for payloads to and from S3: auto (the default), require or off",
        choices=("auto", "require", "off"),
    ),
    Flag(
        "--rdma-transport NAME",
        "only ofi-verbs or hipobj-rc-v2, or with no adapter, ofi-tcp or ofi-shm",
    ),
    Flag("--rdma-address IP", "of the local interface for RDMA"),
)


def password(prefix: str) -> tuple[Flag, Flag]:
    return (
        Flag(f"--{prefix}password-file FILE", "its first line is the password"),
        Flag(f"--{prefix}password-command COMMAND", "it prints the password"),
    )


def secret(title: str, prefix: str = "", *, is_new: bool = False) -> Group:
    key_file = "a file of random content" + "; generated if it does not exist" * is_new
    return Group(
        title, *password(prefix), Flag(f"--{prefix}key-file FILE", key_file), exclusive=True
    )


def repository(*, is_new: bool = False) -> tuple[Flag | Group, ...]:
    """For a command that opens one."""
    title = "secret (or BLOCKHAUL_KEY_FILE, BLOCKHAUL_PASSWORD, or a prompt)"
    return JSON, QUIET, _STORE, secret(title, is_new=is_new)


def job(*, has_processes: bool = False) -> tuple[Flag | Group, ...]:
    """For a command that `is_job`."""
    resources = Group("resources", *_RESOURCES, *[_PROCESSES] * has_processes)
    return _METRICS, resources, LIMITS, *repository()
