"""A backup driver for OpenStack Cinder.

The modules here run inside cinder-backup, perhaps under eventlet, and never load the engine. That
runs in the process of `child`, which never loads Cinder. They share `messages` alone.
"""

DRIVER_NAME = "blockhaul.cinder.BlockhaulBackupDriver"
"""Cinder's rows record it, so it must not change."""


def __getattr__(name: str) -> object:
    if name == "BlockhaulBackupDriver":
        from blockhaul.cinder.driver import BlockhaulBackupDriver

        return BlockhaulBackupDriver
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
