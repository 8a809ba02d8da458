"""`blockhaul gateway`. A signal is how it is meant to end."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from blockhaul.api.gateway import GatewaySettings, serve_gateway
from blockhaul.cli.output import print_json, say
from blockhaul.cli.statuses import DONE
from blockhaul.runtime.addresses import parse_host_and_port
from blockhaul.runtime.logs import logging_to_stderr

if TYPE_CHECKING:
    from blockhaul.gateway.processes import Endpoints


@logging_to_stderr()
def gateway(arguments: argparse.Namespace) -> int:
    given: dict[str, Any] = vars(arguments) | {
        "listen": arguments.listen and parse_host_and_port(arguments.listen, "--listen"),
        "metrics_listen": arguments.metrics_listen
        and parse_host_and_port(arguments.metrics_listen, "--metrics-listen"),
    }
    names = (field.name for field in dataclasses.fields(GatewaySettings))
    settings = GatewaySettings(**{name: given[name] for name in names if given[name] is not None})

    def announce(endpoints: "Endpoints") -> None:
        say(f"serving {settings.store} as s3://{settings.bucket} at {endpoints.s3}")
        if endpoints.metrics:
            say(f"serving metrics at {endpoints.metrics}/metrics")
        if arguments.json:
            print_json(
                {"endpoint": endpoints.s3, "bucket": settings.bucket, "metrics": endpoints.metrics}
            )

    serve_gateway(settings, on_ready=announce)
    return DONE
