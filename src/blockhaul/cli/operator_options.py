"""The options of `operator`."""

from argparse import ArgumentParser

from blockhaul.cli.units import parse_duration, parse_size


def add_operator_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    own = "the operator's own, which holds its Lease (default blockhaul)"
    add("--namespace", default="blockhaul", metavar="NAME", help=own)
    apart = "goes into the names of snapshots; give each cluster its own (default: default)"
    add("--cluster-name", default="default", metavar="NAME", help=apart)
    probes = "for /healthz, /readyz and /metrics (default 127.0.0.1:8080)"
    add(
        "--metrics-listen",
        dest="listen",
        default="127.0.0.1:8080",
        metavar="[HOST:]PORT",
        help=probes,
    )
    add("--spoke-config", metavar="FILE", help="take jobs from the hub that this TOML file names")

    add = parser.add_argument_group("movers").add_argument
    add("--mover-image", required=True, metavar="IMAGE", help="the one that the chart allows")
    policies = ("Always", "IfNotPresent", "Never")
    add("--mover-pull-policy", choices=policies, default=policies[1], help="default IfNotPresent")
    add("--movers-per-node", type=int, default=2, metavar="N", help="at once (default 2)")
    add("--max-movers", type=int, default=32, metavar="N", help="in the cluster (default 32)")
    add("--mover-cpus", type=float, default=2, metavar="N", help="the limit of each (default 2)")
    memory = "the limit of each (default 1G)"
    add("--mover-memory", type=parse_size, default=1 << 30, metavar="SIZE", help=memory)
    nodes = "run them only on nodes with this label; may be given more than once"
    add("--mover-node-selector", action="append", default=[], metavar="KEY=VALUE", help=nodes)
    taints = "also on nodes with this taint; may be given more than once"
    add("--mover-toleration", action="append", default=[], metavar="KEY", help=taints)
    late = "fail one whose pod cannot start for this long (default 15m)"
    add("--mover-start-timeout", type=parse_duration, default=900, metavar="DURATION", help=late)
