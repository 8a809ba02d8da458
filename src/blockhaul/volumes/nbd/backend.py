"""Any NBD server as a source and a target.

NBD does not say when a bitmap was started. So a bitmap is used only if the parent's backup saw it
empty on the same read-only export, which shows that it counts from the state that was read then.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import Backend, Target, TargetRules
from blockhaul.volumes.base import Extent
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.nbd.uri import Uri, parse_uri
from blockhaul.volumes.nbd.volume import NbdVolume, connect
from blockhaul.volumes.qemu.bitmaps import changes
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source, UntrackedError
from blockhaul.volumes.target import check_fits, needs_overwrite

_NO_BITMAP = "nbd"
_LARGEST_CLUSTER = 2 << 20  # of qcow2; NBD does not tell


def _connect(
    uri: Uri, sleep: Callable[[float], None], bitmaps: Sequence[str] = ()
) -> AbstractContextManager[NbdVolume]:
    return connect(
        uri.address,
        uri.export,
        label=uri.label,
        bitmaps=bitmaps,
        tls=uri.tls(),
        timeout=uri.timeout,
        sleep=sleep,
    )


class NbdSource(Source):
    def __init__(self, locator: str) -> None:
        self._uri = uri = parse_uri(locator)
        self._bitmaps = [name for name in (uri.dirty_bitmap, uri.next_bitmap) if name]
        self._claimed: dict[int, NbdVolume] = {}  # by request
        self.identity = uri.identity
        if uri.next_bitmap and uri.next_bitmap == uri.dirty_bitmap:
            raise UsageError("x-next-bitmap is x-dirty-bitmap; start a new bitmap for each backup")

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        with (
            claim_on_host(request.owner, self._uri.label, f"{self.identity} {request.name}"),
            _connect(self._uri, request.sleep, self._bitmaps) as self._claimed[id(request)],
        ):
            try:
                yield
            finally:
                del self._claimed[id(request)]

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        with contextlib.ExitStack() as stack:
            # Many servers end with their first client, so the claim's connection is the one.
            volume = self._claimed.get(id(request)) or stack.enter_context(
                _connect(self._uri, request.sleep, self._bitmaps)
            )
            name = self._uri.export.rpartition("/")[2]
            name = "disk" if name in ("", ".", "..") else name
            if not self._bitmaps:
                yield Capture([CapturedVolume(name, volume)])
                return
            token = self._start_counting(volume, request)
            yield Capture(
                [
                    CapturedVolume(
                        name, volume, token=token, changes_since=lambda t: self._changes(volume, t)
                    )
                ]
            )

    def _token(self, bitmap: str) -> str:
        return f"nbd {self.identity} {bitmap}"

    def _start_counting(self, volume: NbdVolume, request: Request) -> str:
        if (bitmap := self._uri.next_bitmap) is None:
            return _NO_BITMAP
        try:
            _require_read_only(volume)
            if list(volume.dirty_extents(bitmap)):
                raise UntrackedError(f"the bitmap {bitmap} is not empty, so it is not new")
        except UntrackedError as error:
            request.warn(f"the next backup will read all of {self._uri.label}, because {error}")
            return _NO_BITMAP
        return self._token(bitmap)

    def _changes(self, volume: NbdVolume, token: str) -> list[Extent]:
        if (bitmap := self._uri.dirty_bitmap) is None:
            raise UntrackedError("the URI has no x-dirty-bitmap")
        if token != self._token(bitmap):
            raise UntrackedError(
                f"nothing shows that the bitmap {bitmap} counts from the parent, whose backup did "
                "not start it as x-next-bitmap on this export"
            )
        _require_read_only(volume)
        return changes(volume, bitmap, cluster_size=_LARGEST_CLUSTER)


def _require_read_only(volume: NbdVolume) -> None:
    if not volume.is_read_only:
        raise UntrackedError("the export is writable, so it may change while it is read")


@contextlib.contextmanager
def open_export(locator: str, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    uri = parse_uri(locator)
    if not rules.overwrite:  # before connecting, which would use up a server that takes one client
        raise needs_overwrite(uri.label, "is an export, which may hold data")
    with _connect(uri, job.sleep) as volume:
        if volume.is_read_only:
            raise VolumeError(f"{uri.label} is read-only; export it for writing, or choose another")
        check_fits(uri.label, volume.size, size)
        if not volume.can_flush:
            job.warn(f"{uri.label} cannot flush, so sync its storage before you rely on it")
        yield Target(volume, is_new=False, keeps_tail=True, identity=uri.identity)
        if not rules.dry_run:
            volume.flush()


BACKEND = Backend(NbdSource, open_export)
