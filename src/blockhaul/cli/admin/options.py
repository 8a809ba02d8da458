"""The actions of `blockhaul fleet` and their options. Like `cli.options`, it imports little."""

from argparse import ArgumentParser, ArgumentTypeError

from blockhaul.cli.units import parse_duration

# For each action: what it does, and an example.
ACTIONS = {
    "status": ("show the fleet in numbers", "--json"),
    "whoami": ("show the token's name and role", "--token-file viewer.token"),
    "problems list": ("list what needs attention, worst first", "--kind overdue"),
    "problems dismiss": ("dismiss a failure or a damage", "3fa4c2d19b07e655"),
    "enrol": ("make a one-time token for a spoke", "site-a --label region=eu"),
    "enrolments list": ("list one-time tokens", "--search site-a"),
    "enrolments revoke": ("revoke a one-time token", "3fa4c2d19b07e655"),
    "spokes list": ("list spokes", "--state offline --label region=eu"),
    "spokes show": ("show a spoke, and what its file allows", "site-a"),
    "spokes set": ("set a spoke's labels or its limit", "site-a --max-jobs 2"),
    "spokes revoke": ("shut a spoke out, and cancel its jobs", "site-a"),
    "volumes list": ("list what the spokes have discovered", "--state unprotected"),
    "volumes show": ("show a volume and its last jobs", "rbd:vms/db --spoke site-a"),
    "repositories list": ("list the spokes' repositories", "--search offsite"),
    "repositories set": ("limit a repository's jobs", "s3://backups/all --max-jobs 20"),
    "policies list": ("list policies", "--json"),
    "policies show": ("print a policy as TOML", "nightly"),
    "policies apply": ("create or change the policies of a file", "policies.toml --dry-run"),
    "policies run": ("back up a policy's volumes now", "nightly --wait"),
    "policies delete": ("delete a policy; its snapshots stay", "nightly"),
    "jobs list": ("list jobs, newest first", "--state active --spoke site-a"),
    "jobs show": ("show a job", "3fa4c2d19b07e655"),
    "jobs start": ("start a job", "restore rbd:vms/db --spoke site-b --target rbd:vms/db2 --wait"),
    "jobs submit": ("start all the jobs of a file, or none", "restores.toml --wait"),
    "jobs wait": ("wait for jobs to end", "3fa4c2d19b07e655 --timeout 1h"),
    "jobs cancel": ("cancel a job", "3fa4c2d19b07e655"),
    "tokens list": ("list admins' and viewers' tokens", "--json"),
    "tokens create": ("make a token", "wallboard --role viewer --valid-for 90d"),
    "tokens revoke": ("revoke a token", "wallboard"),
    "audit list": ("list who changed what, newest first", "--actor alice"),
}
# These repeat `fleet.records`, which is slow to import. A test holds them equal.
KINDS = ("backup", "restore", "copy", "prune", "verify", "drill")
PROBLEM_KINDS = ("damaged", "overdue", "failing", "offline", "discovery")
SPOKE_STATES = ("online", "offline", "revoked")
VOLUME_STATES = ("damaged", "overdue", "failing", "unprotected", "waiting", "ok", "gone")
JOB_STATES = ("queued", "running", "succeeded", "failed", "cancelled", "active", "ended")

_NEWEST = 50
_VOLUME = "a volume's id, name or source"
_FILTERS: dict[str, dict[str, tuple[str, ...] | str]] = {
    "problems list": {"kind": PROBLEM_KINDS, "spoke": "NAME", "volume": "VOLUME"},
    "spokes list": {"state": SPOKE_STATES, "label": "KEY=VALUE"},
    "volumes list": {
        "state": VOLUME_STATES,
        "spoke": "NAME",
        "policy": "NAME",
        "label": "KEY=VALUE",
    },
    "jobs list": {
        "state": JOB_STATES,
        "kind": KINDS,
        "spoke": "NAME",
        "volume": "VOLUME",
        "policy": "NAME",
    },
    "audit list": {"actor": "NAME", "action": "ACTION"},
}


def add_action_options(parser: ArgumentParser, action: str) -> None:
    add = parser.add_argument
    match action.split():
        case [_, "list"]:
            _add_listing(parser, action)
        case ["problems" | "enrolments", _]:
            add("id", metavar="ID", help="as `list` shows it")
        case ["enrol"]:
            replaces = "the spoke's name; if there is such a spoke, the new one takes its place"
            add("name", metavar="NAME", nargs="?", help=replaces)
            _add_labels(parser, "given to the spoke")
            add("--valid-for", default="24h", metavar="DURATION", help="default 24h")
            add("--count", type=int, default=1, metavar="N", help="make N, for unnamed spokes")
        case ["volumes", "show"]:
            add("volume", metavar="VOLUME", help=_VOLUME)
            add("--spoke", metavar="NAME", help="if several spokes have it")
        case ["repositories", "set"]:
            add("repository", metavar="REPOSITORY", help="its id or location")
            _add_most_jobs(parser, "over all spokes", required=True)
        case ["policies", "apply"]:
            add("file", metavar="FILE", help="TOML, with a [[policy]] table for each")
            add("--delete-others", action="store_true", help="delete those not in the file")
        case ["jobs", "start"]:
            _add_new_job(parser)
        case ["jobs", "submit"]:
            add("file", metavar="FILE", help="TOML, with a [[job]] table for each")
        case ["jobs", "wait"]:
            add("ids", metavar="ID", nargs="+", help="of the jobs")
        case ["jobs", _]:
            add("id", metavar="ID", help="of the job")
        case ["tokens", "create"]:
            add("name", metavar="NAME", help="who holds it; the audit log shows this")
            add("--role", choices=("admin", "viewer"), required=True, help="a viewer only looks")
            add("--valid-for", metavar="DURATION", help="default: until it is revoked")
        case [_, _]:
            add("name", metavar="NAME", help="its name or id")
    if action == "spokes set":
        _add_labels(parser, "these replace all that an admin set before")
        add("--no-labels", action="store_true", help="remove those that an admin set")
        _add_most_jobs(parser, "0 holds its jobs back", required=False)
    if action in ("policies apply", "policies delete", "spokes revoke"):
        add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    if action in ("policies run", "jobs start", "jobs submit", "jobs cancel"):
        add("--wait", action="store_true", help="wait for the end")
    if action in ("policies run", "jobs start", "jobs submit", "jobs cancel", "jobs wait"):
        patience = "stop waiting after this long; the jobs go on"
        add("--timeout", type=parse_duration, metavar="DURATION", help=patience)
    add_connection_options(parser)


def add_connection_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("hub").add_argument
    add("--hub", metavar="URL", help="or BLOCKHAUL_HUB (default: a hub on this machine)")
    add("--token-file", metavar="PATH", help="holds your token (or BLOCKHAUL_HUB_TOKEN)")
    add("--ca-file", metavar="PATH", help="trust this CA for TLS (or BLOCKHAUL_HUB_CA_FILE)")


def _add_listing(parser: ArgumentParser, action: str) -> None:
    add = parser.add_argument
    add("--search", dest="q", metavar="TEXT", help="part of a name, in either case")
    for name, values in _FILTERS.get(action, {}).items():
        if isinstance(values, str):
            add(f"--{name}", metavar=values, help=f"only those with this {name}")
        else:
            add(f"--{name}", type=str.lower, choices=values, help=f"only those of this {name}")
    most = _NEWEST if action in ("jobs list", "audit list") else None
    either = parser.add_mutually_exclusive_group().add_argument
    first = f"only the first N (default: {most or 'all'})"
    either("--limit", dest="most", type=_positive, default=most, metavar="N", help=first)
    either("--all", action="store_true", help="however many there are")


def _add_new_job(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", type=str.lower, choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add("volume", metavar="VOLUME", nargs="?", help=f"{_VOLUME}; or give --spoke and --repository")
    add("--spoke", metavar="NAME", help="the one that runs it (default: the volume's)")
    add("--source", help="with --spoke, in place of VOLUME")
    add("--policy", metavar="NAME", help="whose repository, limits, retention and copy apply")
    add("--repository", metavar="NAME", help="as the spoke's file calls it")
    add("--snapshot", help="default: the volume's newest")
    add("--to", metavar="NAME", help="the repository that a copy goes to")
    add("--read-data", metavar="SHARE", help="how much a verify reads back, such as 10%%")
    add("--id", help="makes the command safe to repeat: a job with this id starts once")
    add = parser.add_argument_group("restore").add_argument
    add("--target", help="where to write, as the spoke sees it")
    add("--overwrite", action="store_true", help="change an existing target in place")
    add("--member", metavar="NAME", help="one of the snapshot's members")
    add("--path", dest="paths", action="append", default=[], metavar="PATH", help="only this file")
    add = parser.add_argument_group("limits and retries").add_argument
    for name in "upload", "download", "read":
        add(f"--limit-{name}", metavar="RATE", help="such as 20MiB/s")
    add("--cpus", dest="job_cpus", type=float, metavar="N", help="a count or a fraction of cores")
    add("--memory", dest="job_memory", metavar="SIZE", help="such as 512M")
    add("--attempts", type=int, metavar="N", help="how often to try")
    add("--backoff", metavar="DURATION", help="the pause before the second attempt")
    add("--attempt-timeout", metavar="DURATION", help="an attempt that runs longer has failed")


def _add_labels(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--label",
        dest="labels",
        type=_label,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"may be repeated; {meaning}",
    )


def _add_most_jobs(parser: ArgumentParser, meaning: str, required: bool) -> None:
    meaning = f"how many run at once; {meaning}"
    parser.add_argument(
        "--max-jobs", type=_count_or_off, required=required, metavar="N|off", help=meaning
    )


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError(f"'{text}' is not a label; write it as region=eu")
    return key, value


def _count_or_off(text: str) -> int | str:
    if text.lower() == "off":
        return "off"
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a count; write it as 4, or off for no limit")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"'{text}' is not a count above 0")
    return int(text)
