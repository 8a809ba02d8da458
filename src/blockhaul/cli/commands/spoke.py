"""`blockhaul spoke`."""

import asyncio
from argparse import Namespace

import msgspec

from blockhaul.api import BlockhaulError
from blockhaul.cli.control import listening
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.progress import Reporter
from blockhaul.cli.statuses import DONE, FAILED
from blockhaul.cli.until_stopped import run_until_stopped
from blockhaul.runtime.buffers import limit_heaps
from blockhaul.runtime.extras import needing
from blockhaul.runtime.logs import logging_to_stderr
from blockhaul.runtime.priority import lower_priority
from blockhaul.runtime.settings_file import find_settings
from blockhaul.runtime.tls import trusting
from blockhaul.runtime.units import size_text

with needing("spoke"):
    from blockhaul.fleet.spoke.identity import name_of
    from blockhaul.fleet.spoke.real import RealEngine
    from blockhaul.fleet.spoke.service import serve
    from blockhaul.fleet.spoke.settings import Settings, read_spoke_file


def spoke(arguments: Namespace) -> int:
    settings = read_spoke_file(
        find_settings(arguments.config, "BLOCKHAUL_SPOKE_CONFIG", "spoke.toml")
    )
    if arguments.check:
        return asyncio.run(_check(settings, as_json=arguments.json))
    limit_heaps()
    if settings.file.background and (error := lower_priority()):
        say(f"warning: the spoke could not take the lowest priority ({error}); use the limits")
    with logging_to_stderr(quiet=arguments.quiet), listening("spoke", settings.budget):
        run_until_stopped(serve(settings, arguments.token_file))
    if not arguments.quiet:
        say("stopped; unfinished jobs go on at the next start")
    return DONE


async def _check(settings: Settings, *, as_json: bool) -> int:
    trusting(settings.ca_file)
    found = await RealEngine(settings, name_of(settings)).discover("check")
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
