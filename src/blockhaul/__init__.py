"""Fast, encrypted, deduplicating backup of large volumes. Start with `Repository`."""

import importlib

__version__ = "0.1.0"

# The API is loaded on first use, so that `blockhaul --help` does not pay for it. These parts are
# loaded later still, so that a backup does not pay for them.
_ON_DEMAND = {
    "costs": "BackupCost ClassCost Cost RestoreCost SnapshotCost",
    "diagnosis": "CpuReport Diagnosis Features SourceReport StoreReport Verdict",
    "exporting": "Disk Listening LiveRestore Namespace NbdServer NvmeTarget SnapshotDisk Subsystem "
    "VolumeDisk default_nqn open_disk",
    "observing": "Metrics Trace",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from blockhaul.api import *  # noqa: F403
    from blockhaul.api.costs import *  # noqa: F403
    from blockhaul.api.diagnosis import *  # noqa: F403
    from blockhaul.api.exporting import *  # noqa: F403
    from blockhaul.api.observing import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        for part, names in _ON_DEMAND.items():
            if name in names.split():
                return getattr(importlib.import_module(f"blockhaul.api.{part}"), name)
        api = importlib.import_module("blockhaul.api")
        if name == "__all__":
            return sorted([*api.__all__, *" ".join(_ON_DEMAND.values()).split()])
        if name in api.__all__:
            return getattr(api, name)
        raise AttributeError(f"module 'blockhaul' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
