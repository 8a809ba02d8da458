"""Pruning beside running backups, by the protocol in docs/format.md: plan, wait, verdict, sweep.

Each step works from what is stored, so any process can finish what another began.
"""

from blockhaul.engine.prune.losses import describe_lost, losses, lost_snapshots
from blockhaul.engine.prune.options import PruneOptions
from blockhaul.engine.prune.run import (
    Deferred,
    PruneResult,
    await_verdict,
    prune,
    supersede_records,
)
from blockhaul.engine.prune.wait import RunningBackup

__all__ = [
    "Deferred",
    "PruneOptions",
    "PruneResult",
    "RunningBackup",
    "await_verdict",
    "describe_lost",
    "losses",
    "lost_snapshots",
    "prune",
    "supersede_records",
]
