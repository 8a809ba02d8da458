"""An NVMe/TCP target for disks."""

from blockhaul.export.nvme.layout import NamespaceEntry, SubsystemEntry, read_layout
from blockhaul.export.nvme.subsystems import Namespace, Subsystem, default_nqn
from blockhaul.export.nvme.target import NvmeTarget

__all__ = [
    "Namespace",
    "NamespaceEntry",
    "NvmeTarget",
    "Subsystem",
    "SubsystemEntry",
    "default_nqn",
    "read_layout",
]
