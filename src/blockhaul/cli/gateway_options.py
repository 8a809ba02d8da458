"""The options of `blockhaul gateway`. It imports next to nothing, so that --help is quick."""

from argparse import ArgumentParser

from blockhaul.cli.units import parse_duration, parse_size


def add_gateway_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("store", metavar="STORE", help="a directory or s3://bucket/prefix")
    tenants = "TOML: each tenant's keys, prefix, role, quota and rate; read again when it changes"
    add("--tenants", metavar="FILE", required=True, help=tenants)
    add("--listen", metavar="[HOST:]PORT", help="default 127.0.0.1:9000; port 0 is any free one")
    add("--bucket", metavar="NAME", help="what clients call the store (default: backups)")
    add("--tls-cert", metavar="FILE", help="serve HTTPS, with this PEM chain")
    add("--tls-key", metavar="FILE", help="and this PEM key")
    add("--insecure", action="store_true", help="listen beyond loopback without TLS")
    add("--json", action="store_true", help="print the addresses as one JSON document")

    add = parser.add_argument_group("limits").add_argument
    add("--processes", type=int, metavar="N", help="default 1; each can use about a core")
    # A gateway runs no job, so these two must not be taken for a job's.
    memory = "each process's buffers (default 128M, and 512M in front of S3)"
    add("--memory", dest="buffers", type=parse_size, metavar="SIZE", help=memory)
    add("--max-connections", type=int, metavar="N", help="for each process (default 512)")
    add("--max-object-size", type=parse_size, metavar="SIZE", help="default 256M")
    silent = "drop a client that is silent for this long (default 20s)"
    add("--client-timeout", type=parse_duration, metavar="DURATION", help=silent)

    add = parser.add_argument_group("operation").add_argument
    metrics = "serve /metrics, /-/live and /-/ready here"
    add("--metrics-listen", dest="metrics_address", metavar="[HOST:]PORT", help=metrics)
    add("--access-log", metavar="FILE", help="a line of JSON for each request; - is stdout")
    delay = "after SIGTERM, fail /-/ready and serve on for this long (default 0)"
    add("--drain-delay", type=parse_duration, metavar="DURATION", help=delay)
    drain = "then wait this long for the requests in flight (default 25s)"
    add("--drain-timeout", type=parse_duration, metavar="DURATION", help=drain)

    add = parser.add_argument_group("RDMA").add_argument
    offered = "offer ofi-verbs, hipobj-rc-v2, ofi-shm or ofi-tcp; may be repeated"
    add("--rdma-transport", dest="offered", action="append", metavar="NAME", help=offered)
    add("--rdma-address", metavar="IP", help="the local address of payloads")
    peers = "a token may name an address here, besides its sender's; may be repeated"
    add("--rdma-peer", dest="rdma_peers", action="append", metavar="NETWORK", help=peers)
