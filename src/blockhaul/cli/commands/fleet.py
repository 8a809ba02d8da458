"""`blockhaul fleet`."""

from argparse import Namespace

from blockhaul.cli.admin import access, jobs, overview, policies, spokes, volumes
from blockhaul.cli.admin.connecting import connect_to_hub

_MODULES = (access, jobs, overview, policies, spokes, volumes)


def fleet(arguments: Namespace) -> int:
    name = arguments.command.removeprefix("fleet ").replace(" ", "_")
    action = next(getattr(module, name) for module in _MODULES if hasattr(module, name))
    status: int = action(connect_to_hub(arguments), arguments)
    return status
