"""Changed blocks of RBD images that something else has snapshotted. Loaded only on demand."""

from blockhaul.volumes.rbd.settings import CephLogin
from blockhaul.volumes.rbd.siblings import Clones, open_clones

__all__ = ["CephLogin", "Clones", "open_clones"]
