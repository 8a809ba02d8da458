"""The options for archived data."""

from argparse import Namespace

from blockhaul.api.restoring import Thawing


def thawing_of(arguments: Namespace) -> Thawing:
    tier = (arguments.thaw_tier or Thawing.tier).lower()
    return Thawing(tier, arguments.thaw_days, wait=not arguments.no_wait)
