"""Which hub to ask, and with which token. A token is never an argument."""

import os
from argparse import Namespace

from blockhaul.cli.output import say
from blockhaul.fleet.address import DEFAULT_PORT, is_in_the_clear
from blockhaul.fleet.client import HubClient
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import read_word


def connect_to_hub(arguments: Namespace) -> HubClient:
    url = arguments.hub or _variable("BLOCKHAUL_HUB") or f"http://127.0.0.1:{DEFAULT_PORT}"
    ca_file = arguments.ca_file or _variable("BLOCKHAUL_HUB_CA_FILE")
    hub = HubClient(url, _token(arguments.token_file), ca_file=ca_file)
    if is_in_the_clear(hub.url):
        say(f"warning: {hub.url} has no TLS, so the network can read your token")
    return hub


def _variable(name: str) -> str | None:
    if os.environ.get(name) == "":  # it must not pass for the default hub
        raise UsageError(f"{name} is empty; give it a value, or unset it")
    return os.environ.get(name)


def _token(path: str | None) -> str:
    if path is None:
        if token := _variable("BLOCKHAUL_HUB_TOKEN"):
            return token.strip()
        raise UsageError(
            "no token was given; set BLOCKHAUL_HUB_TOKEN or pass --token-file. "
            "The hub prints the first one when it first starts"
        )
    return read_word(path, "token")
