"""Which hub to ask, and with which token. A token is never an argument."""

import os
from argparse import Namespace
from urllib.parse import urlsplit

from blockhaul.cli.output import say
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.routes import DEFAULT_PORT
from blockhaul.runtime.addresses import is_loopback
from blockhaul.runtime.errors import UsageError

_MOST_BYTES = 4096


def connect_to_hub(arguments: Namespace) -> HubClient:
    url = arguments.hub or _variable("BLOCKHAUL_HUB") or f"http://127.0.0.1:{DEFAULT_PORT}"
    ca_file = arguments.ca_file or _variable("BLOCKHAUL_HUB_CA_FILE")
    hub = HubClient(url, _token(arguments.token_file), ca_file=ca_file)
    if hub.url.startswith("http:") and not is_loopback(urlsplit(hub.url).hostname or ""):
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
    try:
        with open(path, "rb") as file:
            words = file.read(_MOST_BYTES).decode("utf-8-sig").split()
    except OSError as error:
        # The path is not repeated, since it may be the token itself.
        raise UsageError(f"cannot read the token file: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"the token file {path} is not UTF-8 text; save it as that") from None
    if len(words) != 1:
        problem = "holds more than a token" if words else "is empty"
        raise UsageError(f"the token file {path} {problem}; put the token alone in it")
    return words[0]
