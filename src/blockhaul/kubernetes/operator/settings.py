"""What the cluster's administrator decides. No user of a namespace can change it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blockhaul.runtime.errors import UsageError

MIN_MOVER_MEMORY = 256 << 20
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True, kw_only=True)
class Settings:
    mover_image: str
    namespace: str
    """The operator's own, which holds its Lease."""
    cluster_name: str = "default"
    """Part of each snapshot's name, so that clusters which share a repository stay apart."""
    movers_per_node: int = 2
    max_movers: int = 32
    mover_cpus: float = 2
    mover_memory: int = 1 << 30
    mover_pull_policy: str = "IfNotPresent"
    mover_node_selector: Mapping[str, str] = field(default_factory=dict)
    mover_tolerations: Sequence[str] = ()
    """The keys of taints."""
    mover_start_timeout: float = 900

    def __post_init__(self) -> None:
        for option, name in ("--namespace", self.namespace), ("--cluster-name", self.cluster_name):
            if not _DNS_LABEL.fullmatch(name):
                raise UsageError(
                    f"{option} takes up to 63 lower-case letters, digits and hyphens, "
                    f"unlike {name!r:.80}"
                )
        if not (1 <= self.movers_per_node <= 1000 and 1 <= self.max_movers <= 1000):
            raise UsageError("--movers-per-node and --max-movers must be from 1 to 1000")
        if not 0.1 <= self.mover_cpus <= 256:
            raise UsageError("--mover-cpus must be from 0.1 to 256")
        if self.mover_memory < MIN_MOVER_MEMORY:
            raise UsageError("a mover needs 256M of memory at least; raise --mover-memory")
