"""`blockhaul gateway`. A signal is how it is meant to end."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from blockhaul.api import UsageError
from blockhaul.api.gateway import GatewaySettings, serve_gateway
from blockhaul.cli.observing import parse_address
from blockhaul.cli.output import print_json, say
from blockhaul.cli.statuses import DONE

if TYPE_CHECKING:
    from blockhaul.gateway.processes import Endpoints


def gateway(arguments: argparse.Namespace) -> int:
    if arguments.json and arguments.access_log == "-":
        raise UsageError("--json and --access-log - both need stdout; give the log a file")
    given: dict[str, Any] = vars(arguments) | {
        "listen": arguments.listen and parse_address(arguments.listen, "--listen"),
        "metrics_listen": arguments.metrics_address and parse_address(arguments.metrics_address),
        "memory": arguments.buffers,
        "rdma_transports": arguments.offered,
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

    serve_gateway(settings, on_ready=announce, say=say)
    return DONE
