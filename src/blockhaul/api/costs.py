"""The result types of `Repository.cost`, apart so that only it pays for importing them."""

from blockhaul.engine.cost import (
    THAW_DAYS,
    BackupCost,
    ClassCost,
    Cost,
    RestoreCost,
    SnapshotCost,
)

__all__ = ["THAW_DAYS", "BackupCost", "ClassCost", "Cost", "RestoreCost", "SnapshotCost"]
