"""The result types of `Repository.cost`, apart so that only it pays for importing them."""

from blockhaul.engine.cost import THAW_DAYS as THAW_DAYS
from blockhaul.engine.cost import (
    BackupCost,
    ClassCost,
    Cost,
    RestoreCost,
    SnapshotCost,
)

__all__ = ["BackupCost", "ClassCost", "Cost", "RestoreCost", "SnapshotCost"]
