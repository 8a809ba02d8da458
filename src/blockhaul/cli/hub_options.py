"""The options of `hub`."""

from argparse import ArgumentParser

from blockhaul.cli.units import parse_duration


def add_hub_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", metavar="[HOST:]PORT", help="default 127.0.0.1:8420")
    add("--tls-cert", metavar="PATH", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="PATH", help="and its key")
    first = "holds the first admin token, in place of one that is made up and printed"
    add("--admin-token-file", metavar="PATH", help=first)
    add("--new-admin-token", action="store_true", help="print another admin token, and end")
    hook = "holds a URL that hears of failed jobs and missed objectives"
    add("--webhook-file", metavar="PATH", help=hook)
    add("--json", action="store_true", help="print the address and the token as one line of JSON")

    add = parser.add_argument_group("database").add_argument
    add("--data", metavar="DIR", help="for SQLite (default ~/.local/share/blockhaul/hub)")
    url = "postgresql://USER@HOST/DATABASE, which any number of replicas can share"
    add("--database", metavar="URL", help=url)
    add("--database-password-file", metavar="PATH", help="or PGPASSWORD, or ~/.pgpass")

    add = parser.add_argument_group("times, which should be the same on all replicas").add_argument
    for name, meaning in (
        ("lost-after", "a spoke this long silent is offline, and its attempts fail (default 5m)"),
        ("dead-after", "a replica this long silent has its work taken over (default 15s)"),
        ("keep-history", "how long jobs that have ended are kept (default 90d)"),
    ):
        add(f"--{name}", type=parse_duration, metavar="DURATION", help=meaning)
