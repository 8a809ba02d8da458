"""The scripted interleavings hold, and fail without any one step of the protocol."""

import pytest

from tests.simulation.machine import ViolationError
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.scripts import SCRIPTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SCRIPTS)
def test_nothing_is_lost_and_no_garbage_is_left_when(name):
    missed_stops = SCRIPTS[name]()
    assert not missed_stops


@pytest.mark.parametrize("step", MUTANTS)
def test_an_invariant_breaks_without(step):
    mutant = MUTANTS[step]
    with mutated(mutant), pytest.raises(ViolationError):
        SCRIPTS[mutant.script]()
