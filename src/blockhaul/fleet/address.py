"""A hub's address, as admins and spokes give it."""

import re
from urllib.parse import urlsplit

from blockhaul.runtime.addresses import is_loopback
from blockhaul.runtime.errors import UsageError

DEFAULT_PORT = 8420


def checked_url(url: str) -> str:
    """The address is not repeated, since a token may have been put in its place."""
    try:
        parts = urlsplit(url := url.strip())
        is_plain = re.fullmatch(r"[!-~]+", url) and not re.search("[@?]", url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            parts.hostname.encode("idna")
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise UsageError(
        f"the hub's address must look like https://hub.example.com:{DEFAULT_PORT}, "
        "with no user, password or token in it"
    )


def is_in_the_clear(url: str) -> bool:
    """Whether the network could read what is sent there."""
    parts = urlsplit(url)
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")
