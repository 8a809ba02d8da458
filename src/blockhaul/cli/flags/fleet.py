"""What follows `blockhaul fleet`. A value that is read as `str` goes to the hub as it is typed."""

from argparse import Namespace

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag, Group, number
from blockhaul.runtime.errors import UsageError

# These repeat `fleet.records`, which is slow to import. A test holds them equal.
KINDS = ("backup", "restore", "copy", "prune", "verify", "drill")
PROBLEM_KINDS = ("damaged", "overdue", "failing", "vanished", "offline", "discovery")
SPOKE_STATES = ("online", "offline", "revoked")
VOLUME_STATES = ("damaged", "overdue", "failing", "unprotected", "waiting", "ok", "gone")
JOB_STATES = ("queued", "running", "succeeded", "failed", "cancelled", "active", "ended")

CA_FILE = Flag("--ca-file FILE", "trust this CA for TLS (or BLOCKHAUL_HUB_CA_FILE)")
_HUB = Group(
    "hub",
    Flag("--hub URL", "or BLOCKHAUL_HUB (default: a hub on this machine)"),
    Flag("--token-file FILE", "holds your token (or BLOCKHAUL_HUB_TOKEN)"),
    CA_FILE,
)
_NEWEST = 50
_A_VOLUME = "a volume's id, name or source"
_NAME = Flag("NAME", "its name or id")
_LISTED_ID = Flag("ID", "as `list` shows it")
_JOB_ID = Flag("ID", "of the job")
_TIMEOUT = Flag("--timeout DURATION", "stop waiting after this long; the jobs go on")
_WAITING = Flag("--wait", "wait for the end"), _TIMEOUT


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(f"'{text}' is not a label; write it as region=eu")
    return key, value


def _count_or_off(text: str) -> int | str:
    if text.lower() == "off":
        return "off"
    if not text.isdecimal():
        raise UsageError(f"'{text}' is not a count; write it as 4, or off for no limit")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise UsageError(f"'{text}' is not a count above 0")
    return int(text)


def _check(arguments: Namespace) -> None:
    if "wait" in arguments and arguments.timeout is not None and not arguments.wait:
        raise UsageError("--timeout says how long --wait waits, so give both")


def _command(summary: str, example: str, *parts: Flag | Group) -> Command:
    return Command(summary, example, *parts, shared.JSON, shared.QUIET, _HUB, check=_check)


def _listing(summary: str, example: str, *filters: Flag, most: int | None = None) -> Command:
    first = f"only the first N (default: {most or 'all'})"
    return _command(
        summary,
        example,
        Flag("--search TEXT", "part of a name, in either case", dest="q"),
        *filters,
        Group(
            "",
            Flag("--limit N", first, dest="most", read=_positive, default=most),
            Flag("--all", "however many there are"),
            exclusive=True,
        ),
    )


def _only(name: str, value: str = "NAME") -> Flag:
    return Flag(f"--{name} {value}", f"only those with this {name}")


def _only_of(name: str, choices: tuple[str, ...]) -> Flag:
    return Flag(f"--{name} {name.upper()}", f"only those: {', '.join(choices)}", choices=choices)


def _labels(meaning: str) -> Flag:
    return Flag("--label KEY=VALUE...", meaning, dest="labels", read=_label)


def _most_jobs(meaning: str, *, required: bool = False) -> Flag:
    meaning = f"how many run at once; {meaning}"
    return Flag("--max-jobs N|off", meaning, read=_count_or_off, required=required)


_NEW_JOB = (
    Flag("KIND", ", ".join(KINDS), choices=KINDS),
    Flag("[VOLUME]", f"{_A_VOLUME}; or give --spoke and --repository"),
    Flag("--spoke NAME", "the one that runs it (default: the volume's)"),
    Flag("--source SOURCE", "with --spoke, in place of VOLUME"),
    Flag("--policy NAME", "whose repository, limits, retention and copy apply"),
    Flag("--repository NAME", "as the spoke's file calls it"),
    Flag("--snapshot SNAPSHOT", "default: the volume's newest"),
    Flag("--to NAME", "the repository that a copy goes to"),
    Flag("--read-data SHARE", "how much a verify reads back, such as 10%", read=str),
    Flag("--id ID", "makes the command safe to repeat: a job with this id starts once"),
    Group(
        "restore",
        Flag("--target TARGET", "where to write, as the spoke sees it"),
        shared.OVERWRITE,
        shared.MEMBER,
        Flag("--path PATH...", "only this file or directory", dest="paths"),
    ),
    Group(
        "limits and retries",
        *(
            Flag(f"--limit-{name} RATE", "such as 20MiB/s", read=str)
            for name in ("upload", "download", "read")
        ),
        Flag("--cpus N", "a count or a fraction of cores", read=number),
        Flag("--memory SIZE", "such as 512M", read=str),
        Flag("--attempts N", "how often to try"),
        Flag("--backoff DURATION", "the pause before the second attempt", read=str),
        Flag("--attempt-timeout DURATION", "an attempt that runs longer has failed", read=str),
    ),
)

# One of these with no further word lists.
GROUPS = {
    "problems": "list and dismiss what needs attention",
    "enrolments": "list and revoke one-time tokens",
    "spokes": "list, show, change and revoke spokes",
    "volumes": "list and show what the spokes have discovered",
    "repositories": "list the spokes' repositories, and limit their jobs",
    "policies": "list, show, apply, run and delete policies",
    "jobs": "list, show, start, wait for and cancel jobs",
    "tokens": "list, make and revoke admins' and viewers' tokens",
    "audit": "list who changed what",
}
COMMANDS = {
    "status": _command("show the fleet in numbers", "--json"),
    "whoami": _command("show the token's name and role", "--token-file viewer.token"),
    "problems list": _listing(
        "list what needs attention, worst first",
        "--kind overdue",
        _only_of("kind", PROBLEM_KINDS),
        _only("spoke"),
        _only("volume", "VOLUME"),
    ),
    "problems dismiss": _command(
        "dismiss a failure, a damage or a vanished volume", "3fa4c2d19b07e655", _LISTED_ID
    ),
    "enrol": _command(
        "make a one-time token for a spoke",
        "site-a --label region=eu",
        Flag("[NAME]", "the spoke's name; if there is such a spoke, the new one takes its place"),
        _labels("given to the spoke"),
        Flag("--valid-for DURATION", "default 24h", read=str, default="24h"),
        Flag("--count N", "make N, for unnamed spokes", default=1),
    ),
    "enrolments list": _listing("list one-time tokens", "--search site-a"),
    "enrolments revoke": _command("revoke a one-time token", "3fa4c2d19b07e655", _LISTED_ID),
    "spokes list": _listing(
        "list spokes",
        "--state offline --label region=eu",
        _only_of("state", SPOKE_STATES),
        _only("label", "KEY=VALUE"),
    ),
    "spokes show": _command("show a spoke, and what its file allows", "site-a", _NAME),
    "spokes set": _command(
        "set a spoke's labels or its limit",
        "site-a --max-jobs 2",
        _NAME,
        _labels("these replace all that an admin set before"),
        Flag("--no-labels", "remove those that an admin set"),
        _most_jobs("0 holds its jobs back"),
    ),
    "spokes revoke": _command(
        "shut a spoke out, and cancel its jobs", "site-a", _NAME, shared.DRY_RUN
    ),
    "volumes list": _listing(
        "list what the spokes have discovered",
        "--state unprotected",
        _only_of("state", VOLUME_STATES),
        _only("spoke"),
        _only("policy"),
        _only("label", "KEY=VALUE"),
    ),
    "volumes show": _command(
        "show a volume and its last jobs",
        "rbd:vms/db --spoke site-a",
        Flag("VOLUME", _A_VOLUME),
        Flag("--spoke NAME", "if several spokes have it"),
    ),
    "repositories list": _listing("list the spokes' repositories", "--search offsite"),
    "repositories set": _command(
        "limit a repository's jobs",
        "s3://backups/all --max-jobs 20",
        Flag("REPOSITORY", "its id or location"),
        _most_jobs("over all spokes", required=True),
    ),
    "policies list": _listing("list policies", "--json"),
    "policies show": _command("print a policy as TOML", "nightly", _NAME),
    "policies apply": _command(
        "create or change the policies of a file",
        "policies.toml --dry-run",
        Flag("FILE", "TOML, with a [[policy]] table for each"),
        Flag("--delete-others", "delete those not in the file"),
        shared.DRY_RUN,
    ),
    "policies run": _command("back up a policy's volumes now", "nightly --wait", _NAME, *_WAITING),
    "policies delete": _command(
        "delete a policy; its snapshots stay", "nightly", _NAME, shared.DRY_RUN
    ),
    "jobs list": _listing(
        "list jobs, newest first",
        "--state active --spoke site-a",
        _only_of("state", JOB_STATES),
        _only_of("kind", KINDS),
        _only("spoke"),
        _only("volume", "VOLUME"),
        _only("policy"),
        most=_NEWEST,
    ),
    "jobs show": _command("show a job", "3fa4c2d19b07e655", _JOB_ID),
    "jobs start": _command(
        "start a job",
        "restore rbd:vms/db --spoke site-b --target rbd:vms/db2 --wait",
        *_NEW_JOB,
        *_WAITING,
    ),
    "jobs submit": _command(
        "start all the jobs of a file, or none",
        "restores.toml --wait",
        Flag("FILE", "TOML, with a [[job]] table for each"),
        *_WAITING,
    ),
    "jobs wait": _command(
        "wait for jobs to end",
        "3fa4c2d19b07e655 --timeout 1h",
        Flag("ID...", "of the jobs", dest="ids"),
        _TIMEOUT,
    ),
    "jobs cancel": _command("cancel a job", "3fa4c2d19b07e655", _JOB_ID, *_WAITING),
    "tokens list": _listing("list admins' and viewers' tokens", "--json"),
    "tokens create": _command(
        "make a token",
        "wallboard --role viewer --valid-for 90d",
        Flag("NAME", "who holds it; the audit log shows this"),
        Flag(
            "--role ROLE",
            "admin, or viewer, who only looks",
            choices=("admin", "viewer"),
            required=True,
        ),
        Flag("--valid-for DURATION", "default: until it is revoked", read=str),
    ),
    "tokens revoke": _command("revoke a token", "wallboard", _NAME),
    "audit list": _listing(
        "list who changed what, newest first",
        "--actor alice",
        _only("actor"),
        _only("action", "ACTION"),
        most=_NEWEST,
    ),
}
