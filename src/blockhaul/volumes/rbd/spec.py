"""The spelling of an image: rbd:POOL/[NAMESPACE/]IMAGE[@SNAP]."""

import re
from dataclasses import dataclass

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text

_LOCATOR = re.compile(r"rbd:([^/@]+)/(?:([^/@]+)/)?([^/@]+)(?:@([^/@]+))?")


@dataclass(frozen=True)
class Spec:
    pool: str
    namespace: str
    image: str
    snapshot: str | None = None

    @classmethod
    def parse(cls, locator: str) -> "Spec":
        parts = _LOCATOR.fullmatch(locator)
        if parts is None:
            raise UsageError(
                f"{path_text(locator)} does not name an image; "
                "write rbd:POOL/IMAGE or rbd:POOL/NAMESPACE/IMAGE, and @SNAP for a snapshot"
            )
        return cls(parts[1], parts[2] or "", parts[3], parts[4])

    @property
    def place(self) -> str:
        return f"{self.pool}/{self.namespace}" if self.namespace else self.pool

    @property
    def identity(self) -> str:
        return path_text(f"rbd:{self.place}/{self.image}")

    @property
    def locator(self) -> str:
        return f"rbd:{self.place}/{self.image}" + (f"@{self.snapshot}" if self.snapshot else "")
