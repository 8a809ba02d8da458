"""What a target serves, and to whom. Each identifier follows from that alone, so it lasts."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TypeVar
from uuid import UUID

from blake3 import blake3

from blockhaul.export.disk import Disk
from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.base import ResizedVolume, Volume
from blockhaul.wire.nvme.commands import DISCOVERY_NQN, MAX_NAMESPACES, MAX_NQN, is_nqn

BLOCK_SIZES = (512, 4096)
MAX_SUBSYSTEMS = 256

_T = TypeVar("_T", bound=Hashable)


@dataclass(frozen=True)
class Namespace:
    disk: Disk
    _: KW_ONLY
    nsid: int = 1
    block_size: int = 512
    uuid: UUID | None = None
    """What hosts know it by, in place of the disk's identity."""

    @property
    def identity(self) -> UUID:
        return self.uuid or self.disk.identity

    @cached_property
    def blocks(self) -> int:
        """A last, partial block is filled up with zeros, unless a write to those could be lost."""
        whole, rest = divmod(self.disk.size, self.block_size)
        return whole + bool(rest and self.disk.read_only)

    @cached_property
    def volume(self) -> Volume:
        """To read from."""
        size = self.blocks * self.block_size
        return ResizedVolume(self.disk, size) if size > self.disk.size else self.disk


@dataclass(frozen=True)
class Subsystem:
    nqn: str
    namespaces: Sequence[Namespace]
    _: KW_ONLY
    hosts: Sequence[str] = ()
    """The NQNs of the hosts that may see it and connect. If there are none, all may."""

    @cached_property
    def by_nsid(self) -> dict[int, Namespace]:
        return {namespace.nsid: namespace for namespace in self.namespaces}

    @property
    def serial(self) -> str:
        return blake3(self.nqn.encode()).hexdigest(10)

    def admits(self, host: str) -> bool:
        return not self.hosts or host in self.hosts


def default_nqn(disk: Disk) -> str:
    return f"nqn.2014-08.org.nvmexpress:uuid:{disk.identity}"


def check_nqn(text: str) -> None:
    if not is_nqn(text) or " " in text:
        raise UsageError(
            f"{text!r:.80} is not an NQN; write one like nqn.2026-01.com.example:name, "
            f"of at most {MAX_NQN} bytes"
        )
    if text == DISCOVERY_NQN:
        raise UsageError(f"{text} is the discovery service's name; choose another")


def check_names(nqns: Sequence[str]) -> None:
    if not 0 < len(nqns) <= MAX_SUBSYSTEMS:
        raise UsageError(f"there are {len(nqns)} subsystems; give 1 to {MAX_SUBSYSTEMS}")
    for nqn in nqns:
        check_nqn(nqn)
    if twice := _repeated(nqns):
        raise UsageError(f"two subsystems are named {twice}; rename one")


def check_namespaces(nqn: str, nsids: Sequence[int], block_sizes: Iterable[int]) -> None:
    if not nsids:
        raise UsageError(f"{nqn} has no namespace; add one")
    for nsid in nsids:
        if not 0 < nsid <= MAX_NAMESPACES:
            raise UsageError(f"{nqn} has the nsid {nsid}; choose from 1 to {MAX_NAMESPACES}")
    if twice := _repeated(nsids):
        raise UsageError(f"two namespaces of {nqn} have the nsid {twice}; change one")
    for size in block_sizes:
        if size not in BLOCK_SIZES:
            raise UsageError(f"{nqn} cannot have blocks of {size} bytes; choose 512 or 4096")


def check_subsystems(subsystems: Sequence[Subsystem]) -> None:
    check_names([subsystem.nqn for subsystem in subsystems])
    identities = []
    for subsystem in subsystems:
        nqn, namespaces = subsystem.nqn, subsystem.namespaces
        for host in subsystem.hosts:
            check_nqn(host)
        check_namespaces(
            nqn, [each.nsid for each in namespaces], (each.block_size for each in namespaces)
        )
        for namespace in namespaces:
            if not namespace.blocks:
                raise UsageError(
                    f"namespace {namespace.nsid} of {nqn} is smaller than a block; "
                    "export a larger disk"
                )
            identities.append((nqn, namespace.nsid, namespace.identity))
    check_identities(identities)


def check_identities(identities: Iterable[tuple[str, int, UUID]]) -> None:
    """Each comes after its NQN and nsid."""
    owners: dict[UUID, str] = {}
    for nqn, nsid, identity in identities:
        name = f"namespace {nsid} of {nqn}"
        if not identity.int:
            raise UsageError(f"{name} has a uuid of zeros, which hosts ignore; give another")
        if (owner := owners.setdefault(identity, name)) != name:
            raise UsageError(
                f"{owner} and {name} have the same identifier, so a host would drop one; "
                "give one of them its own uuid"
            )


def _repeated(values: Iterable[_T]) -> _T | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)
