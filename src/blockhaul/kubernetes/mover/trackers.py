"""Who is asked what a snapshot holds, and what has changed in it."""

from typing import Protocol

from blockhaul import api
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.marks import Marks


class Tracker(Protocol):
    """Of one snapshot. A method names all of its ranges, or raises UntrackedError."""

    def mark_allocated(self, marks: Marks) -> None: ...

    def mark_changes(self, base_handle: str, marks: Marks) -> None: ...


def tracker_for(
    claim: orders.SourceVolume, device: api.Volume, namespace: str, request: api.Request
) -> Tracker | api.UntrackedError:
    """Or why there is none. Each kind is slow to import, and takes memory."""
    match claim.tracker:
        case orders.MetadataService() as service:
            from blockhaul.kubernetes.mover.csi import CsiTracker

            return CsiTracker(service, namespace, claim.snapshot, request.sleep)
        case orders.Rbd():
            from blockhaul.kubernetes.mover.rbd import RbdTracker

            return RbdTracker(claim.handle, device, request)
        case orders.Untracked(reason=reason):
            return api.UntrackedError(reason)
