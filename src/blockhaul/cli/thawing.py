"""The options for archived data, and what commands say of it."""

from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import Thaw, Thawing
from blockhaul.cli.documents import Document


def thawing_of(arguments: Namespace) -> Thawing:
    tier = arguments.thaw_tier or Thawing.tier
    return Thawing(tier=tier, days=arguments.thaw_days, wait=not arguments.no_wait)


def thaw_document(thaw: Thaw | None) -> Document | None:
    return None if thaw is None else asdict(thaw)


def thaw_lines(thaw: Thaw | None) -> list[str]:
    """For a dry run."""
    if thaw is None:
        return []
    return [f"would thaw {thaw}" if thaw.packs_frozen else "nothing needs thawing"]
