"""What a repository costs: to keep, to back up to and to restore from. No data pack is read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from statistics import fmean

from blockhaul.engine.catalog import list_snapshots, time_of
from blockhaul.engine.holdings import Sizes, holdings
from blockhaul.engine.prices import DAYS_IN_MONTH, GB, HOT, ClassPrices, Prices
from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import block_spans
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.listing_reader import ListingReader, OnLost
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.packs import generations_in
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Observer
from blockhaul.runtime.pool import Pool, batched

THAW_DAYS = 3

_DAY = 86400
_RECENT = 7  # snapshots, from which a backup is estimated
_NAMES_AT_ONCE = 4
# How backups and restores work by default.
_DATA_PACK, _META_PACK, _WINDOW = 16 * MIB, 2 * MIB, 4096
_BACKUP_OVERHEAD = 8  # puts and listings besides those of packs: lease, looks, index, snapshot


@dataclass(frozen=True)
class ClassCost:
    storage_class: str
    objects: int
    bytes_stored: int
    bytes_billed: int
    """With minimum sizes and overheads."""
    month: float
    minimum_days: float
    bytes_young: int
    """Billed bytes that have not yet been stored for the minimum days."""
    committed: float
    """What the rest of their minimum costs, even if they are deleted now."""


@dataclass(frozen=True)
class SnapshotCost:
    id: str
    name: str
    time: datetime
    bytes_added: int
    """What no older snapshot holds."""
    bytes_alone: int
    """What no other snapshot holds: the most that forgetting just this one frees."""
    month: float
    """Of `bytes_alone`."""


@dataclass(frozen=True)
class BackupCost:
    """An estimate of a name's next backup."""

    name: str
    based_on: int
    """How many recent incrementals. With 0, it is what the newest snapshot added."""
    bytes_added: int
    requests: int
    price: float
    """Of the requests."""
    month: float
    """Of keeping what it adds."""
    committed: float
    """Of keeping that for the minimum days."""


@dataclass(frozen=True)
class RestoreCost:
    """An estimate of restoring a name's newest snapshot to empty volumes."""

    name: str
    snapshot: str
    packs: int
    bytes_packs: int
    bytes_downloaded: int
    requests: int
    requests_price: float
    retrieval: float
    thawing: Mapping[str, float]
    """By tier, if the class needs it. Packs are thawed whole."""
    egress: float
    """Billed only if the data leaves the provider's network."""

    @property
    def price(self) -> float:
        """Without thawing and egress."""
        return self.requests_price + self.retrieval


@dataclass(frozen=True)
class Cost:
    prices_date: date
    prices_source: str
    currency: str
    classes: tuple[ClassCost, ...]
    snapshots: tuple[SnapshotCost, ...]
    backups: tuple[BackupCost, ...]
    restores: tuple[RestoreCost, ...]
    complete: bool
    """False if a snapshot or a part of a map was unreadable, and so is left out."""

    @property
    def month(self) -> float:
        return sum(each.month for each in self.classes)


def cost(repo: Repo, prices: Prices) -> Cost:
    rates = _Rates(prices, repo.config.storage_class or HOT)
    damage: list[DamageError] = []

    def on_damage(_: object, error: DamageError) -> None:
        damage[:] = damage or [error]

    snapshots = list_snapshots(repo, None, on_damage)
    classes, pack_sizes = _storage(repo, rates)
    added, alone = holdings(NodeReader(repo, on_damage), snapshots)
    by_name: defaultdict[str, list[tuple[StoredSnapshot, Sizes]]] = defaultdict(list)
    for snapshot, sizes in zip(snapshots, added, strict=True):
        by_name[snapshot.record.name].append((snapshot, sizes))
    histories = [by_name[name] for name in sorted(by_name)]

    def restore(snapshot: StoredSnapshot) -> RestoreCost:
        with repo.job.part(repo.job.budget, Observer()) as part:  # which counts its own requests
            nodes = NodeReader(repo.for_job(part), on_damage)
            return _restore(nodes, snapshot, pack_sizes, rates, on_damage)

    with Pool(repo.job, _NAMES_AT_ONCE, "cost") as pool:
        restores = tuple(pool.map(restore, (history[-1][0] for history in histories)))
    if damage:
        now = look(repo)
        if not all(now.counts(each.key.id, each.key.number) for each in snapshots):
            return cost(repo, prices)  # what a prune deleted meanwhile is no damage
        repo.job.warn(f"{damage[0]}, so the costs are incomplete; run `blockhaul verify`")
    return Cost(
        prices_date=prices.date,
        prices_source=prices.source,
        currency=prices.currency,
        classes=classes,
        snapshots=tuple(
            SnapshotCost(
                id=snapshot.key.id,
                name=snapshot.record.name,
                time=time_of(snapshot.key),
                bytes_added=new.data + new.meta,
                bytes_alone=own.data + own.meta,
                month=rates.month(own.data, own.meta),
            )
            for snapshot, new, own in zip(snapshots, added, alone, strict=True)
        ),
        backups=tuple(_backup(history, rates) for history in histories),
        restores=restores,
        complete=not damage,
    )


class _Rates:
    def __init__(self, prices: Prices, data_class: str) -> None:
        self.prices = prices
        self.data_class = data_class
        self.data = prices.of(data_class)
        self.hot = prices.of(HOT)

    def month(self, data: float, meta: float) -> float:
        return (data * self.data.gb_month + meta * self.hot.gb_month) / GB


class _Tally:
    """The objects of one class."""

    def __init__(self, name: str, prices: ClassPrices) -> None:
        self._name, self._prices = name, prices
        self.objects = self.stored = self.billed = self.young = 0
        self._byte_days = 0.0

    def add(self, size: int, age: float) -> None:
        billed = self._prices.billed_size(size)
        self.objects += 1
        self.stored += size
        self.billed += billed
        if (days := self._prices.minimum_days - max(age, 0) / _DAY) > 0:
            self.young += billed
            self._byte_days += billed * days

    def priced(self) -> ClassCost:
        prices = self._prices
        return ClassCost(
            storage_class=self._name,
            objects=self.objects,
            bytes_stored=self.stored,
            bytes_billed=self.billed,
            month=prices.month(self.billed) + self.objects / 1000 * prices.month_per_1000,
            minimum_days=prices.minimum_days,
            bytes_young=self.young,
            committed=self._byte_days / GB / DAYS_IN_MONTH * prices.gb_month,
        )


def _storage(repo: Repo, rates: _Rates) -> tuple[tuple[ClassCost, ...], dict[PackId, int]]:
    """Also the size of each data pack."""
    tallies = {name: _Tally(name, rates.prices.of(name)) for name in (HOT, rates.data_class)}
    pack_sizes: dict[PackId, int] = {}
    for found in repo.store.list(""):
        is_data = found.name.startswith(f"{DATA}/")
        tallies[rates.data_class if is_data else HOT].add(found.size, repo.store.now() - found.time)
        if is_data:
            tallies[HOT].billed += int(rates.data.hot_overhead_kb * KIB)
            for pack, _ in generations_in([found]):
                pack_sizes[pack] = max(pack_sizes.get(pack, 0), found.size)
    return tuple(tally.priced() for tally in tallies.values()), pack_sizes


def _backup(history: Sequence[tuple[StoredSnapshot, Sizes]], rates: _Rates) -> BackupCost:
    # One whose parent is gone seems to have added what the forgotten backups before it did, too.
    ids = {snapshot.key.id for snapshot, _ in history}
    recent = [sizes for snapshot, sizes in history if snapshot.record.parent in ids][-_RECENT:]
    samples = recent or [history[-1][1]]
    data, meta = fmean(each.data for each in samples), fmean(each.meta for each in samples)
    data_puts = fmean(math.ceil(each.data / _DATA_PACK) for each in samples)
    hot_puts = fmean(math.ceil(each.meta / _META_PACK) for each in samples) + _BACKUP_OVERHEAD
    billed = data_puts and data_puts * rates.data.billed_size(round(data / data_puts))
    hot_billed = meta + data_puts * rates.data.hot_overhead_kb * KIB
    least = rates.month(billed * rates.data.minimum_days, hot_billed * rates.hot.minimum_days)
    return BackupCost(
        name=history[-1][0].record.name,
        based_on=len(recent),
        bytes_added=round(data + meta),
        requests=round(data_puts + hot_puts),
        price=(data_puts * rates.data.put_per_1000 + hot_puts * rates.hot.put_per_1000) / 1000,
        month=rates.month(billed, hot_billed),
        committed=least / DAYS_IN_MONTH,
    )


def _data_of(nodes: NodeReader, member: Member, on_lost: OnLost) -> Iterator[Ref]:
    """In the order of a restore."""
    if member.kind == VOLUME:
        return (ref for _, ref in MapReader(nodes, member).walk(0))
    listing = ListingReader(nodes, member, on_lost)
    return (c.ref for entry in listing.entries() for c in listing.chunks(entry) if c.ref)


def _restore(
    nodes: NodeReader,
    snapshot: StoredSnapshot,
    pack_sizes: Mapping[PackId, int],
    rates: _Rates,
    on_lost: OnLost,
) -> RestoreCost:
    packs: set[PackId] = set()
    requests = size = 0
    for member in snapshot.record.members:
        for window in batched(_data_of(nodes, member, on_lost), _WINDOW):
            for span in block_spans(set(window)):
                packs.add(span[0].pack)
                requests += 1
                size += span[-1].offset + span[-1].length - span[0].offset
    hot_requests, hot_size = nodes.repo.job.requests.get, nodes.repo.job.counts["downloaded"]
    whole = sum(pack_sizes.get(pack, 0) for pack in packs)
    prices, data, hot = rates.prices, rates.data, rates.hot
    return RestoreCost(
        name=snapshot.record.name,
        snapshot=snapshot.key.id,
        packs=len(packs),
        bytes_packs=whole,
        bytes_downloaded=size + hot_size,
        requests=requests + hot_requests,
        requests_price=(requests * data.get_per_1000 + hot_requests * hot.get_per_1000) / 1000,
        retrieval=(size * data.retrieval_per_gb + hot_size * hot.retrieval_per_gb) / GB,
        thawing={
            tier: prices.thawing(rates.data_class, tier, len(packs), whole, THAW_DAYS) or 0.0
            for tier in data.tiers
        },
        egress=(size + hot_size) / GB * prices.egress_per_gb,
    )
