"""`blockhaul hub`."""

import json
import logging
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import platformdirs

from blockhaul.api import UsageError, password_from_file
from blockhaul.cli.output import print_lines, say, warn
from blockhaul.cli.statuses import DONE
from blockhaul.fleet.hub.settings import Settings
from blockhaul.runtime.addresses import is_loopback, parse_host_and_port
from blockhaul.runtime.extras import needing
from blockhaul.runtime.logs import logging_to_stderr

_RANGES = {"lost_after": (1, 86400), "dead_after": (1, 3600), "keep_history": (1, 3650 * 86400)}


@logging_to_stderr()
def hub(arguments: Namespace) -> int:
    settings = _settings(arguments)
    # DBOS takes its database, and where to send telemetry, from these before its own settings.
    for name in [name for name in os.environ if name.startswith("DBOS_")]:
        del os.environ[name]
    with needing("hub"):
        from blockhaul.fleet.hub.opening import new_admin_token
        from blockhaul.fleet.hub.server import serve

    # Its tracebacks of malformed requests would quote their headers, tokens among them.
    logging.getLogger("aiohttp.server").disabled = True
    if arguments.new_admin_token:
        token = new_admin_token(settings)
        print_lines(json.dumps({"token": token}) if arguments.json else str(token))
        return DONE

    def announce(url: str, token: str | None) -> None:
        if not (settings.tls or is_loopback(settings.listen[0])):
            warn("tokens cross the network in the clear; give --tls-cert, or put TLS in front")
        if arguments.json:
            print_lines(json.dumps({"url": url, "token": token}))
            return
        print_lines(f"the hub and its console are at {url}")
        if token:
            print_lines(f"admin token, shown only this once: {token}")
        if not settings.database:
            say(f"its database is in {settings.data}")

    serve(settings, announce)
    return DONE


def _settings(arguments: Namespace) -> Settings:
    if arguments.database and arguments.data:
        raise UsageError("--data is for SQLite and --database for PostgreSQL; give one of them")
    if arguments.database_password_file and not arguments.database:
        raise UsageError("--database-password-file is for --database; give both")
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise UsageError("TLS needs both --tls-cert and --tls-key")
    chosen: dict[str, Any] = {}
    for name, (least, most) in _RANGES.items():
        if (seconds := getattr(arguments, name)) is not None:
            if not least <= seconds <= most:
                raise UsageError(f"--{name.replace('_', '-')} must be from {least}s to {most}s")
            chosen[name] = seconds
    if arguments.listen:
        chosen["listen"] = parse_host_and_port(arguments.listen, "--listen")
    token, webhook = _secret(arguments.admin_token_file), _secret(arguments.webhook_file)
    if token and not re.fullmatch(r"[!-~]{20,200}", token := token.strip()):
        raise UsageError(
            "an admin token is 20 to 200 characters of ASCII, with no space; "
            "make one with `openssl rand -hex 32`"
        )
    if webhook and not re.fullmatch(r"(?i)https?://[^\s/]\S*", webhook := webhook.strip()):
        raise UsageError(f"{arguments.webhook_file} holds no URL; write it as https://HOST/PATH")
    return Settings(
        data=Path(arguments.data or platformdirs.user_data_path("blockhaul") / "hub"),
        database=arguments.database,
        database_password=_secret(arguments.database_password_file),
        tls=(Path(arguments.tls_cert), Path(arguments.tls_key)) if arguments.tls_cert else None,
        admin_token=token,
        webhook=webhook,
        **chosen,
    )


def _secret(path: str | None) -> str | None:
    return password_from_file(path, warn=warn).typed if path else None
