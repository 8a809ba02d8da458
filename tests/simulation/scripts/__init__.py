"""Interleavings that chance seldom finds. Each ends in `settle`, and may raise ViolationError.

They do not check their own course with `assert`, since a mutant must fail by what it breaks.
"""

from tests.simulation.scripts import backups, prunes
from tests.simulation.scripts.stage import SCRIPTS

__all__ = ["SCRIPTS", "backups", "prunes"]
