"""The commands that run until they are stopped, and the simulator."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.fleet import CA_FILE
from blockhaul.cli.flags.kinds import Command, Flag, Group, number
from blockhaul.runtime.errors import UsageError

_TLS = (
    Flag("--tls-cert FILE", "serve HTTPS, with this PEM chain"),
    Flag("--tls-key FILE", "and this PEM key"),
)


def _check_gateway(arguments: Namespace) -> None:
    if arguments.json and arguments.access_log == "-":
        raise UsageError("--json and --access-log - both need stdout; give the log a file")


GATEWAY = Command(
    "serve a store over S3 to tenants with keys and limits of their own",
    "/srv/backups --tenants tenants.toml",
    Flag("STORE", "a directory or s3://bucket/prefix"),
    Flag(
        "--tenants FILE",
        "TOML: each tenant's keys, prefix, role, quota and rate; read again when it changes",
        required=True,
    ),
    Flag("--listen [HOST:]PORT", "default 127.0.0.1:9000; port 0 is any free one"),
    Flag("--bucket NAME", "what clients call the store (default: backups)"),
    *_TLS,
    Flag("--insecure", "listen beyond loopback without TLS"),
    Flag("--json", "print the addresses as one JSON document"),
    Group(
        "limits",
        Flag("--processes N", "default 1; each can use about a core"),
        Flag("--memory SIZE", "each process's buffers (default 128M, and 512M in front of S3)"),
        Flag("--max-connections N", "for each process (default 512)"),
        Flag("--max-object-size SIZE", "default 256M"),
        Flag(
            "--client-timeout DURATION", "drop a client that is silent for this long (default 20s)"
        ),
    ),
    Group(
        "operation",
        Flag("--metrics-listen [HOST:]PORT", "serve /metrics, /healthz and /readyz here"),
        Flag("--access-log FILE", "a line of JSON for each request; - is stdout"),
        Flag(
            "--drain-delay DURATION",
            "after SIGTERM, fail /readyz and serve on for this long (default 0)",
        ),
        Flag(
            "--drain-timeout DURATION",
            "then wait this long for the requests in flight (default 25s)",
        ),
    ),
    Group(
        "RDMA",
        Flag(
            "--rdma-transport NAME...",
            "offer ofi-verbs, hipobj-rc-v2, ofi-shm or ofi-tcp",
            dest="rdma_transports",
        ),
        Flag("--rdma-address IP", "the local address of payloads"),
        Flag(
            "--rdma-peer NETWORK...",
            "a token may name an address here, besides its sender's",
            dest="rdma_peers",
        ),
    ),
    check=_check_gateway,
)
HUB = Command(
    "schedule a fleet's backups, and serve its console",
    "--listen 127.0.0.1:8420",
    Flag("--listen [HOST:]PORT", "default 127.0.0.1:8420"),
    *_TLS,
    Flag(
        "--admin-token-file FILE",
        "holds the first admin token, in place of one that is made up and printed",
    ),
    Flag("--new-admin-token", "print another admin token, and end"),
    Flag("--webhook-file FILE", "holds a URL that hears of failures and unprotected volumes"),
    Flag("--json", "print the address and the token as one line of JSON"),
    Group(
        "database",
        Flag("--data DIR", "for SQLite (default ~/.local/share/blockhaul/hub)"),
        Flag(
            "--database URL",
            "postgresql://USER@HOST/DATABASE, which any number of replicas can share",
        ),
        Flag("--database-password-file FILE", "or PGPASSWORD, or ~/.pgpass"),
    ),
    Group(
        "times, which should be the same on all replicas",
        Flag(
            "--lost-after DURATION",
            "a spoke this long silent is offline, and its attempts fail (default 5m)",
        ),
        Flag(
            "--dead-after DURATION",
            "a replica this long silent has its work taken over (default 15s)",
        ),
        Flag("--keep-history DURATION", "how long jobs that have ended are kept (default 90d)"),
    ),
)


def _check_spoke(arguments: Namespace) -> None:
    if arguments.json and not arguments.check:
        raise UsageError("a running spoke has no result to print; give --json with --check")


SPOKE = Command(
    "run a hub's jobs on this machine",
    "--config spoke.toml --token-file token",
    Flag(
        "--config FILE",
        "the spoke's TOML file (or BLOCKHAUL_SPOKE_CONFIG; default: spoke.toml in "
        "~/.config/blockhaul, or else in /etc/blockhaul)",
    ),
    Flag(
        "--token-file FILE",
        "holds the one-time token, for the first start (or BLOCKHAUL_ENROL_TOKEN)",
    ),
    Flag("--check", "list the sources and open the repositories, with no hub, and end"),
    Flag("--json", "print the result of --check as one JSON document"),
    Flag("-q --quiet", "print only warnings"),
    check=_check_spoke,
)


def _check_simulate(arguments: Namespace) -> None:
    if not arguments.hubs and (arguments.token_file or arguments.ca_file):
        raise UsageError("--token-file and --ca-file are for a hub of yours; give --hub too")


SIMULATE = Command(
    "try a hub with simulated spokes",
    "--spokes 1000 --jobs 10000",
    Flag("--spokes N", "default 100", default=100),
    Flag("--jobs N", "backups, in all (default 1,000)", default=1000),
    Flag("--sources N", "of each spoke (default 4)", default=4),
    Flag("--slots N", "a spoke's jobs at once (default 2)", default=2),
    Flag("--attempts N", "for each job (default 10)", default=10),
    Flag("--stay", "afterwards, keep the spokes connected and working until interrupted"),
    Flag(
        "--patience DURATION",
        "give the remaining jobs up when nothing happens for this long (default 2m)",
        default=120,
    ),
    shared.JSON,
    shared.QUIET,
    Group(
        "what happens, in shares of the attempts",
        Flag("--seed N", "default 0", default=0),
        Flag("--job-length DURATION", "of a typical job (default 1s)", default=1),
        Flag("--failures SHARE", "the engine fails (default 2%)", default=2),
        Flag("--hangs SHARE", "it stops making progress (default 0.5%)", default=0.5),
        Flag("--crashes SHARE", "the spoke dies and starts again (default 0.5%)", default=0.5),
        Flag(
            "--disconnections SHARE", "the spoke loses its link for a while (default 1%)", default=1
        ),
    ),
    Group(
        "hub (default: a throwaway one)",
        Flag("--hub URL...", "use this replica of a hub", dest="hubs"),
        Flag("--token-file FILE", "holds an admin's token (or BLOCKHAUL_HUB_TOKEN)"),
        CA_FILE,
    ),
    check=_check_simulate,
)
OPERATOR = Command(
    "back up a Kubernetes cluster's PVCs and VMs",
    "--mover-image blockhaul:1",
    Flag(
        "--namespace NAME",
        "the operator's own, which holds its Lease (default blockhaul)",
        default="blockhaul",
    ),
    Flag(
        "--cluster-name NAME",
        "goes into the names of snapshots; give each cluster its own (default: default)",
        default="default",
    ),
    Flag(
        "--metrics-listen [HOST:]PORT",
        "serve /metrics, /healthz and /readyz here (default 127.0.0.1:8080)",
        dest="listen",
        default="127.0.0.1:8080",
    ),
    Flag("--spoke-config FILE", "take jobs from the hub that this TOML file names"),
    Group(
        "movers",
        Flag("--mover-image IMAGE", "the one that the chart allows", required=True),
        Flag(
            "--mover-pull-policy POLICY",
            "Always, IfNotPresent (the default) or Never",
            choices=("Always", "IfNotPresent", "Never"),
            default="IfNotPresent",
        ),
        Flag("--movers-per-node N", "at once (default 2)", default=2),
        Flag("--max-movers N", "in the cluster (default 32)", default=32),
        Flag("--mover-cpus N", "the limit of each (default 2)", read=number, default=2),
        Flag("--mover-memory SIZE", "the limit of each (default 1G)", default=1 << 30),
        Flag("--mover-node-selector KEY=VALUE...", "run them only on nodes with this label"),
        Flag("--mover-toleration KEY...", "also on nodes with this taint"),
        Flag(
            "--mover-start-timeout DURATION",
            "fail one whose pod cannot start for this long (default 15m)",
            default=900,
        ),
    ),
)
