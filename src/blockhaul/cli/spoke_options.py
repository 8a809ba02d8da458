"""The options of `spoke` and `simulate`."""

from argparse import ArgumentParser

from blockhaul.cli.units import parse_duration, parse_percent


def add_spoke_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    where = (
        "the spoke's TOML file (or BLOCKHAUL_SPOKE_CONFIG; default: spoke.toml in "
        "~/.config/blockhaul, or else in /etc/blockhaul)"
    )
    add("--config", metavar="FILE", help=where)
    token = "holds the one-time token, for the first start (or BLOCKHAUL_ENROL_TOKEN)"
    add("--token-file", metavar="PATH", help=token)
    check = "list the sources and open the repositories, with no hub, and end"
    add("--check", action="store_true", help=check)
    add("--json", action="store_true", help="print the result of --check as one JSON document")
    add("-q", "--quiet", action="store_true", help="print only warnings")


def add_simulate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--spokes", type=int, default=100, metavar="N", help="default 100")
    add("--jobs", type=int, default=1000, metavar="N", help="backups, in all (default 1,000)")
    add("--sources", type=int, default=4, metavar="N", help="of each spoke (default 4)")
    add("--slots", type=int, default=2, metavar="N", help="a spoke's jobs at once (default 2)")
    add("--attempts", type=int, default=10, metavar="N", help="for each job (default 10)")
    stay = "afterwards, keep the spokes connected and working until interrupted"
    add("--stay", action="store_true", help=stay)
    patience = "give the remaining jobs up when nothing happens for this long (default 2m)"
    add("--patience", type=parse_duration, default=120, metavar="DURATION", help=patience)
    add("--json", action="store_true", help="print the result as one JSON document")
    add("-q", "--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("what happens, in shares of the attempts").add_argument
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    length = "of a typical job (default 1s)"
    add("--job-length", type=parse_duration, default=1, metavar="DURATION", help=length)
    for name, share, meaning in (
        ("failures", 2, "the engine fails"),
        ("hangs", 0.5, "it stops making progress"),
        ("crashes", 0.5, "the spoke dies and starts again"),
        ("disconnections", 1, "the spoke loses its link for a while"),
    ):
        text = f"{meaning} (default {share}%%)"
        add(f"--{name}", type=parse_percent, default=share, metavar="SHARE", help=text)

    add = parser.add_argument_group("hub (default: a throwaway one)").add_argument
    replicas = "use this hub; give it once for each replica"
    add("--hub", dest="hubs", action="append", default=[], metavar="URL", help=replicas)
    add("--token-file", metavar="PATH", help="holds an admin's token (or BLOCKHAUL_HUB_TOKEN)")
    add("--ca-file", metavar="PATH", help="trust this CA for TLS (or BLOCKHAUL_HUB_CA_FILE)")
