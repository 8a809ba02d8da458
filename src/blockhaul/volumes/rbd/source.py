"""An image as a source. Unless the user names a snapshot, it keeps one of its own for each owner.

The image is open for writing only while a snapshot is taken or removed. So a backup does not make
it look in use, and a killed one seldom leaves a lock that the next must wait out.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.claims import busy, claim_on_host
from blockhaul.volumes.rbd.claim import EVERY_OWNER, claim_in_cluster
from blockhaul.volumes.rbd.cluster import Cluster, connect
from blockhaul.volumes.rbd.image import (
    MIGRATING,
    NON_PRIMARY,
    Image,
    Snapshot,
    find_image,
    open_image,
)
from blockhaul.volumes.rbd.library import CephError
from blockhaul.volumes.rbd.place import Place
from blockhaul.volumes.rbd.settings import CephLogin
from blockhaul.volumes.rbd.spec import Spec
from blockhaul.volumes.rbd.tokens import Token
from blockhaul.volumes.rbd.volume import SourceVolume, unique_id
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source

_OUR_SNAPSHOT = re.compile("blockhaul-([0-9a-f]{16})-[0-9a-f]{12}")
_LAYERED_LUKS = b"RBDL\xba\xbe"


def _belongs_to(owner: str | None, name: str) -> bool:
    """With no owner, to any."""
    parts = _OUR_SNAPSHOT.fullmatch(name)
    return parts is not None and owner in (None, parts[1])


class RbdSource(Source):
    def __init__(
        self,
        locator: str,
        login: CephLogin | None = None,
        *,
        never_rolled_back_to: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """Diffs are slower for each older snapshot that the image may be rolled back to."""
        self._login = login
        self._never_rolled_back_to = never_rolled_back_to
        self._spec = Spec.parse(locator)
        self.identity = self._spec.identity
        self._claimed: Image | None = None

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        with connect(request.sleep, self._login) as cluster, contextlib.ExitStack() as stack:
            image = self._find(cluster)
            if request.owner is not None:
                self._keep_others_out(stack, image, request.owner, request.warn)
                if self._spec.snapshot is None:
                    self._clear_leftovers(image, request)
            self._claimed = image
            yield

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        image, owner = self._claimed, request.owner
        assert image, "a source is claimed first"
        if self._spec.snapshot is not None or owner is None:
            yield self._open(image, self._spec.snapshot, request, self._never_rolled_back_to)
            return
        _refuse_if_migrating(image)
        name = f"blockhaul-{owner}-{os.urandom(6).hex()}"

        def take() -> list[str]:
            with _changing(image) as head:
                earlier = _owned(head, owner)
                head.create_snapshot(name)
                return [snapshot.name for snapshot in earlier]

        try:
            earlier = image.cluster.run(f"take a snapshot of {image.label}", take)
            yield self._open(image, name, request, earlier.__contains__)
        except BaseException:
            _tidy(image, [name], request.warn)
            raise
        _tidy(image, earlier, request.warn)

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        with connect(login=self._login) as cluster, contextlib.ExitStack() as stack:
            image = self._find(cluster)
            self._keep_others_out(stack, image, owner or EVERY_OWNER, None)
            names = [snapshot.name for snapshot in _owned_now(image, owner)]
            for name in [] if dry_run else names:
                cluster.run(f"untrack {image.label}", _remover(image, name))
            return [f"{self.identity}@{name}" for name in names]

    def _find(self, cluster: Cluster) -> Image:
        spec = self._spec

        def find() -> Image:
            place = Place(cluster, spec.pool, spec.namespace)
            image = find_image(place, spec.image)
            if image is None:
                raise VolumeError(f"there is no image {self.identity}; see `rbd ls {place.label}`")
            return image.kept_open()

        return cluster.run(f"open {self.identity}", find)

    def _keep_others_out(
        self,
        stack: contextlib.ExitStack,
        image: Image,
        owner: str,
        warn: Callable[[str], None] | None,
    ) -> None:
        # On one host this also sees a run that is stopped, and so cannot answer.
        stack.enter_context(claim_on_host(owner, self.identity, unique_id(image)))
        try:
            refusal = busy(self.identity)
            stack.enter_context(claim_in_cluster(image.place, self._spec.image, owner, refusal))
        except CephError as error:
            if error.code != errno.EPERM or self._spec.snapshot is None or warn is None:
                raise
            warn(
                f"the Ceph user may only read {self.identity}, so a backup of it from another "
                "host would go unnoticed; allow it `profile rbd` if there may be one"
            )

    def _clear_leftovers(self, image: Image, request: Request) -> None:
        """Do not wait for a commit, or runs that are all killed would each add a snapshot."""
        ours = _owned_now(image, request.owner)
        if len(ours) > 1:
            tokens = filter(None, map(Token.parse, request.parent_tokens()))
            needed = {token.snapshot for token in tokens if token.image == unique_id(image)}
            _tidy(image, [each.name for each in ours if each.id not in needed], request.warn)

    def _open(
        self, head: Image, snapshot: str | None, request: Request, is_leaving: Callable[[str], bool]
    ) -> Capture:
        def open_volume() -> SourceVolume:
            image = open_image(head.place, head.id, head.label).kept_open()
            if snapshot is not None:
                snapshot_id = image.snapshot_named(snapshot)
                if snapshot_id is None:
                    raise VolumeError(
                        f"{head.label} has no snapshot {path_text(snapshot)}; see `rbd snap ls`"
                    )
                image.go_to(snapshot_id)
                _refuse_if_still_arriving(image, snapshot)
            _refuse_if_keyed_apart(image)
            return SourceVolume(image, request.warn)

        volume = head.cluster.run(f"open {head.label}", open_volume)
        name, token = path_text(self._spec.image), volume.token(is_leaving)
        captured = CapturedVolume(name, volume, token=token, changes_since=volume.changes_since)
        return Capture([captured], held=snapshot is not None)


@contextlib.contextmanager
def _changing(image: Image) -> Iterator[Image]:
    with contextlib.closing(open_image(image.place, image.id, image.label, writable=True)) as head:
        _refuse_if_migrating(head)
        yield head


def _refuse_if_migrating(image: Image) -> None:
    """`rbd migration execute` has crashed on an image whose snapshots were changed meanwhile."""
    if image.features() & MIGRATING:
        raise VolumeError(
            f"{image.label} is being migrated, so its snapshots must stay as they are; "
            "run this once the migration is committed, or back up a snapshot that it has"
        )


def _refuse_if_still_arriving(image: Image, snapshot: str) -> None:
    """rbd-mirror first makes a user's snapshot, then one of its own, and then copies their data."""
    later = (each.id for each in image.snapshots() if each.id > image.snapshot_id)
    answers = (each for each in map(image.is_mirrored_up_to, later) if each is not None)
    if not next(answers, not image.features() & NON_PRIMARY):
        raise VolumeError(
            f"rbd-mirror has not copied all of {image.label}@{path_text(snapshot)} yet; "
            "see `rbd mirror image status`, and run this again once it has"
        )


def _refuse_if_keyed_apart(image: Image) -> None:
    """Read as it is stored, such a clone mixes data under two keys, and has the header of one."""
    head = bytearray(min(len(_LAYERED_LUKS), image.overlap()))
    if head:
        image.read_into(memoryview(head), 0)
    if head == _LAYERED_LUKS:
        raise VolumeError(
            f"{image.label} is a clone with an encryption key of its own, so a backup of it could "
            "not be decrypted; run `rbd flatten` on it, with each --encryption-passphrase-file"
        )


def _owned(image: Image, owner: str | None) -> list[Snapshot]:
    return [snapshot for snapshot in image.snapshots() if _belongs_to(owner, snapshot.name)]


def _owned_now(image: Image, owner: str | None) -> list[Snapshot]:
    """Another run may have ended between the opening of `image` and the claim."""

    def look() -> list[Snapshot]:
        with contextlib.closing(open_image(image.place, image.id, image.label)) as fresh:
            return _owned(fresh, owner)

    return image.cluster.run(f"list the snapshots of {image.label}", look)


def _remover(image: Image, name: str) -> Callable[[], None]:
    def remove() -> None:
        with _changing(image) as head:
            head.remove_snapshot(name)

    return remove


def _tidy(image: Image, names: Sequence[str], warn: Callable[[str], None]) -> None:
    for name in names:
        try:
            image.cluster.tidy(f"remove {image.label}@{name}", _remover(image, name))
        except VolumeError as error:
            warn(f"{error}. The next backup will try to remove that snapshot")
