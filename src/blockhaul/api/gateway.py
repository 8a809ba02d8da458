"""The ingest gateway, for its command."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from blockhaul.gateway.settings import GatewaySettings
from blockhaul.runtime.errors import UsageError

if TYPE_CHECKING:
    from blockhaul.gateway.processes import Endpoints

__all__ = ["GatewaySettings", "serve_gateway"]


def serve_gateway(
    settings: GatewaySettings,
    *,
    on_ready: Callable[["Endpoints"], None] = lambda endpoints: None,
) -> None:
    """Serve until SIGTERM or SIGINT, and drain. Call it in the main thread, before others start.

    `on_ready` is given the URLs `s3` and `metrics`. Warnings go to `logging`.
    """
    try:
        from blockhaul.gateway.processes import serve
    except ModuleNotFoundError as error:
        raise UsageError(
            f"the gateway needs {error.name}; run `pip install 'blockhaul[gateway]'`"
        ) from None
    serve(settings, on_ready)
