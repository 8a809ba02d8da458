"""Making archived packs readable."""

from collections.abc import Iterable
from dataclasses import dataclass

from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import UsageError

_TIERS = ("expedited", "standard", "bulk")
_MOST_DAYS = 365


@dataclass(frozen=True)
class Thawing:
    """How to ask for packs whose storage class cannot be read at once."""

    tier: str = "standard"
    """`expedited`, `standard` or `bulk`."""
    days: int | None = None
    """How long they stay readable. By default, long enough to wait for all and to read them."""
    wait: bool = True
    """If not, the job fails once it has asked, unless all are ready."""

    def __post_init__(self) -> None:
        if self.tier not in _TIERS:
            raise UsageError(f"'{self.tier}' is no thaw tier; give expedited, standard or bulk")
        if self.days is not None and not 1 <= self.days <= _MOST_DAYS:
            raise UsageError(f"--thaw-days must be 1 to {_MOST_DAYS}, not {self.days}")


def thaw(repo: Repo, packs: Iterable[PackId], thawing: Thawing) -> None:
    """Return once these data packs can be read. `packs` is used only if their class needs it."""
