"""Parsing what follows `blockhaul fleet`: a noun, a verb and their options."""

import re
from argparse import Namespace

from blockhaul.cli.admin.options import ACTIONS, add_action_options
from blockhaul.cli.arguments import Parser, command_parser, take_word
from blockhaul.runtime.errors import UsageError


def parse_fleet(words: list[str]) -> Namespace:
    if any(re.match(r"--(hub-|admin-)?token(=|$)", word) for word in words):
        raise UsageError(
            "a token is never an argument, where other users could see it; "
            "use BLOCKHAUL_HUB_TOKEN or --token-file"
        )
    possible = [action for action in ACTIONS if action.split()[0] in words] or ["status"]
    parsers = {action: command_parser(f"fleet {action}", *ACTIONS[action]) for action in possible}
    for action, parser in parsers.items():
        add_action_options(parser, action)
    takes_value = set().union(*(parser.options_with_values() for parser in parsers.values()))
    action = noun = take_word(words, takes_value)
    if verbs := [each.split()[1] for each in ACTIONS if each.startswith(f"{noun} ")]:
        asks_for_help = bool({"-h", "--help"} & set(words)) and len(verbs) > 1
        action = f"{noun} {take_word(words, takes_value) or 'list' * (not asks_for_help)}"
    if action not in parsers:
        overview = _overview(f"{noun} " if verbs else "")
        overview.parse_known_args(words)  # --help ends here
        if verbs:
            overview.error(f"{noun} takes one of: {', '.join(verbs)}")
        overview.error(f"there is no action '{noun}'" if noun else "give an action")
    arguments = parsers[action].parse_intermixed_args(words)
    if getattr(arguments, "timeout", None) is not None and not getattr(arguments, "wait", True):
        parsers[action].error("--timeout says how long --wait waits, so give both")
    arguments.command, arguments.fleet_action = "fleet", action
    return arguments


def _overview(prefix: str) -> Parser:
    names = [name for name in ACTIONS if name.startswith(prefix)]
    actions = "\n".join(f"  {name:19}{ACTIONS[name][0]}" for name in names)
    return Parser(
        "blockhaul fleet",
        f"Look at and steer a hub. A noun alone lists.\n\nactions:\n{actions}",
        "`blockhaul fleet ACTION --help` shows an action's options.\n\n"
        f"example:\n  blockhaul fleet {names[0]} {ACTIONS[names[0]][1]}",
        "blockhaul fleet ACTION [OPTIONS]",
    )
