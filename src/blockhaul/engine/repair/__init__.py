"""Healing damage. Nothing is taken from anywhere unless it hashes to the id that it must have."""

from blockhaul.engine.repair.rebuild import Rebuilt
from blockhaul.engine.repair.run import RepairResult, repair

__all__ = ["Rebuilt", "RepairResult", "repair"]
