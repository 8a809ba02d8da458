"""The price table: the one that ships, or a user's. Sizes are given in bytes."""

import datetime
import os
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import UsageError

GB = 1 << 30
DAYS_IN_MONTH = 30
HOT = "STANDARD"
MAX_FILE_SIZE = MIB
BUILT_IN = Path(__file__).with_suffix(".toml")

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]  # which rules out nan and inf
_Part = TypeVar("_Part")
_WORDING = {
    "Object contains unknown field": "there is an unknown key",
    "Object missing required field": "there is no key",
    "Invalid RFC3339 encoded date": "expected a date such as 2026-05-01",
    "Expected `float`": "expected a number",
    "Expected `object`": "expected a table",
}


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Discount(_Table, frozen=True):
    past_gb: Amount
    gb_month: Amount


class TierPrices(_Table, frozen=True):
    per_gb: Amount
    per_1000: Amount


class _Tiers(_Table, frozen=True):
    expedited: TierPrices | None = None
    standard: TierPrices | None = None
    bulk: TierPrices | None = None


class ClassPrices(_Table, frozen=True):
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


class Prices(_Table, frozen=True):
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
    import tomllib  # slow to import

    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(content) > MAX_FILE_SIZE:
        raise UsageError(f"{path} has more than 1 MiB, so it is no price table; check the path")
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise _bad(path, f"it is not TOML: {error}") from None
    if isinstance(classes := table.get("classes"), dict):
        for name, each in classes.items():  # one by one, or msgspec would not say which
            _convert(path, each, ClassPrices, f"classes.{name}")
    prices = _convert(path, table, Prices, "")
    if HOT not in prices.classes:
        raise _bad(path, f"it has no [classes.{HOT}], which metadata is priced by")
    return prices


def _convert(path: object, table: object, kind: type[_Part], place: str) -> _Part:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        for theirs, ours in _WORDING.items():
            problem = problem.replace(theirs, ours)
        place = (place + inner.rstrip("`")).strip(".")
        raise _bad(path, f"at {place or 'the top'}, {problem[0].lower()}{problem[1:]}") from None


def _bad(path: object, problem: str) -> UsageError:
    return UsageError(f"cannot use the prices in {path}: {problem}; {BUILT_IN} is an example")
