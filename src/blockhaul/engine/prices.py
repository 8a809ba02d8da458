"""The price table: the one that ships, or a user's. Sizes are given in bytes."""

import datetime
import os
from pathlib import Path
from typing import Annotated

import msgspec

from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table, read_toml, shaped

GB = 1 << 30
DAYS_IN_MONTH = 30
HOT = "STANDARD"
BUILT_IN = Path(__file__).with_suffix(".toml")

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]  # which rules out nan and inf


class Discount(Table, frozen=True):
    past_gb: Amount
    gb_month: Amount


class TierPrices(Table, frozen=True):
    per_gb: Amount
    per_1000: Amount


class _Tiers(Table, frozen=True):
    expedited: TierPrices | None = None
    standard: TierPrices | None = None
    bulk: TierPrices | None = None


class ClassPrices(Table, frozen=True):
    gb_month: Amount
    put_per_1000: Amount
    get_per_1000: Amount
    discounts: tuple[Discount, ...] = ()
    month_per_1000: Amount = 0  # objects
    retrieval_per_gb: Amount = 0
    minimum_days: Amount = 0
    minimum_kb: Amount = 0
    overhead_kb: Amount = 0
    hot_overhead_kb: Amount = 0
    thaw: _Tiers = _Tiers()

    @property
    def tiers(self) -> dict[str, TierPrices]:
        return {name: tier for name, tier in msgspec.structs.asdict(self.thaw).items() if tier}

    def billed_size(self, size: int) -> int:
        """Of one object, without what it adds to the hot class."""
        return int(max(size, self.minimum_kb * KIB) + self.overhead_kb * KIB)

    def month(self, billed_size: float) -> float:
        price, left = 0.0, billed_size / GB
        for step in sorted(self.discounts, key=lambda step: -step.past_gb):
            price += max(0, left - step.past_gb) * step.gb_month
            left = min(left, step.past_gb)
        return price + left * self.gb_month


class Prices(Table, frozen=True):
    date: datetime.date
    currency: str
    egress_per_gb: Amount
    classes: dict[str, ClassPrices]
    source: str = ""

    def of(self, storage_class: str | None) -> ClassPrices:
        name = storage_class or HOT
        if name not in self.classes:
            raise UsageError(
                f"the price table has no [classes.{name}]; give --prices a copy of {BUILT_IN} "
                "that has it"
            )
        return self.classes[name]

    def thawing(
        self, storage_class: str | None, tier: str, packs: int, size: int, days: float
    ) -> float | None:
        """To thaw packs of `size` in all, and keep them readable. None if there is no price."""
        prices = self.classes.get(storage_class or HOT)
        if prices is None or (found := prices.tiers.get(tier.lower())) is None:
            return None
        copy = self.of(HOT).month(size) * days / DAYS_IN_MONTH
        return size / GB * found.per_gb + packs / 1000 * found.per_1000 + copy


def default_prices() -> Prices:
    return read_prices(BUILT_IN)


def read_prices(path: str | os.PathLike[str]) -> Prices:
    table, _ = read_toml(path)
    try:
        if isinstance(classes := table.get("classes"), dict):
            for name, each in classes.items():
                shaped(each, ClassPrices, f"classes.{name}")
        prices = shaped(table, Prices)
        if HOT not in prices.classes:
            raise UsageError(f"it has no [classes.{HOT}], which metadata is priced by")
    except UsageError as error:
        raise UsageError(
            f"cannot use the prices in {path}: {error}; {BUILT_IN} is an example"
        ) from None
    return prices
