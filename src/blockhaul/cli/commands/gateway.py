"""`blockhaul gateway`. A signal is how it is meant to end."""

import argparse
import dataclasses
from typing import Any

from blockhaul.cli.output import print_json, say
from blockhaul.cli.statuses import DONE
from blockhaul.gateway.settings import GatewaySettings
from blockhaul.runtime.addresses import parse_host_and_port
from blockhaul.runtime.extras import needing
from blockhaul.runtime.logs import logging_to_stderr


@logging_to_stderr()
def gateway(arguments: argparse.Namespace) -> int:
    given: dict[str, Any] = vars(arguments) | {
        "listen": arguments.listen and parse_host_and_port(arguments.listen, "--listen"),
        "metrics_listen": arguments.metrics_listen
        and parse_host_and_port(arguments.metrics_listen, "--metrics-listen"),
    }
    names = (field.name for field in dataclasses.fields(GatewaySettings))
    settings = GatewaySettings(**{name: given[name] for name in names if given[name] is not None})

    with needing("gateway"):
        from blockhaul.gateway.processes import Endpoints, serve

    def announce(endpoints: Endpoints) -> None:
        say(f"serving {settings.store} as s3://{settings.bucket} at {endpoints.s3}")
        if endpoints.metrics:
            say(f"serving metrics at {endpoints.metrics}/metrics")
        if arguments.json:
            print_json(
                {"endpoint": endpoints.s3, "bucket": settings.bucket, "metrics": endpoints.metrics}
            )

    serve(settings, announce)
    return DONE
