"""`blockhaul spoke`."""

import asyncio
from argparse import Namespace

import msgspec

from blockhaul.api import BlockhaulError, UsageError
from blockhaul.cli.control import listening
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.progress import Reporter
from blockhaul.cli.statuses import DONE, FAILED
from blockhaul.cli.until_stopped import run_until_stopped
from blockhaul.runtime.extras import needing
from blockhaul.runtime.priority import lower_priority
from blockhaul.runtime.units import size_text

with needing("spoke"):
    from blockhaul.fleet.spoke.link import open_session
    from blockhaul.fleet.spoke.real import RealEngine
    from blockhaul.fleet.spoke.service import name_of, serve
    from blockhaul.fleet.spoke.settings import Settings, find_file, read_spoke_file


def spoke(arguments: Namespace) -> int:
    if arguments.json and not arguments.check:
        raise UsageError("a running spoke has no result to print; give --json with --check")
    settings = read_spoke_file(find_file(arguments.config))
    if arguments.check:
        return asyncio.run(_check(settings, as_json=arguments.json))
    if settings.file.background and (error := lower_priority()):
        say(f"warning: the spoke could not take the lowest priority ({error}); use the limits")

    def log(message: str) -> None:
        if not arguments.quiet or message.startswith("warning: "):
            say(message)

    with listening("spoke", settings.budget):
        run_until_stopped(serve(settings, arguments.token_file, log))
    log("stopped; unfinished jobs go on at the next start")
    return DONE


async def _check(settings: Settings, *, as_json: bool) -> int:
    await open_session(settings.ca_file).close()
    found = await RealEngine(settings, name_of(settings), say).discover("check")
    problems = list(found.problems)
    for name, known in settings.repositories.items():
        try:
            known.open(Reporter(quiet=True)).close()
        except BlockhaulError as error:
            if (problem := f"repositories.{name}: {error}") not in problems:
                problems.append(problem)
    if as_json:
        document = msgspec.to_builtins(found) | {"problems": problems}
        print_json({key: value for key, value in document.items() if key != "session"})
    else:
        rows = [["SOURCE", "SNAPSHOT NAME", "SIZE", "LABELS"]]
        for each in found.sources:
            size = "" if each.size is None else size_text(each.size)
            labels = " ".join(f"{key}={value}" for key, value in each.labels.items())
            rows.append([each.source, each.name, size, labels])
        print_table(rows)
        print_lines(
            "",
            *(f"repository {each.name}: {each.location}" for each in found.repositories),
            f"jobs: {', '.join(found.kinds) or 'none'}",
            f"targets: {', '.join(found.targets) or 'none'}",
            f"commands: {', '.join(found.commands) or 'none'}",
        )
    for problem in problems:
        say(f"error: {problem}")
    return FAILED if problems else DONE
