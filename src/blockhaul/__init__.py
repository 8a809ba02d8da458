"""Fast, encrypted, deduplicating backup of large volumes. Start with `Repository`."""

import importlib

__version__ = "0.1.0"

# The API is loaded on first use, so that `blockhaul --help` does not pay for it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from blockhaul.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        api = importlib.import_module("blockhaul.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
        raise AttributeError(f"module 'blockhaul' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*importlib.import_module("blockhaul.api").__all__, "__version__"]
