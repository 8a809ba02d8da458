"""What was released keeps working, and nothing becomes a promise unnoticed."""

import pytest

from tests.compatibility import areas
from tests.compatibility.record import additions, breaks

QUICK = ("api", "commands")


@pytest.mark.parametrize(
    "area",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in areas.AREAS],
)
def test_the_surface_is_as_recorded(area):
    promised, present = areas.promised(area), areas.present(area)
    assert list(breaks(promised, present)) == [], "this is promised, so put it back"
    assert list(additions(promised, present)) == [], "run `python -m tests.compatibility`"
