"""An NBD server for disks."""

from blockhaul.export.nbd.server import NbdServer

__all__ = ["NbdServer"]
