"""The sizes of many sources at once, for a service that lists them."""

from blockhaul.volumes.locator import source_sizes

__all__ = ["source_sizes"]
