"""Volumes for a service that is handed its disks. Import it only then: it loads the RBD code."""

from blockhaul.volumes.file import open_file_volume
from blockhaul.volumes.rbd.settings import CephLogin
from blockhaul.volumes.rbd.source import RbdSource
from blockhaul.volumes.rbd.target import open_rbd_volume

__all__ = ["CephLogin", "RbdSource", "open_file_volume", "open_rbd_volume"]
