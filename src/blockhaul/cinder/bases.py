"""The RBD snapshots that diffs count from. A volume keeps one, that of its latest backup.

A base is named as the Ceph driver names its own, so Cinder removes it with the volume. These use
os-brick's connection, and a failure of theirs costs a full read and nothing more.
"""

import contextlib
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cinder import context, exception, objects, utils
from cinder.volume import rpcapi, volume_utils
from msgspec.structs import replace

from blockhaul.cinder import rows
from blockhaul.cinder.messages import BackUp, RbdImage
from blockhaul.cinder.rows import Row

LOG = logging.getLogger(__name__)

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_BASE = re.compile(rf"backup\.({_UUID})\.snap\.blockhaul")
_OF_A_CLONE = re.compile(rf".*({_UUID}).*\.clone_snap")
_SECONDS_FOR_A_CLONE_TO_GO = 600


def base_name(backup_id: str) -> str:
    return f"backup.{backup_id}.snap.blockhaul"


def backend_of(volume: Any) -> str:
    """Short, since a row has little room."""
    return hashlib.sha256(str(volume.host).encode()).hexdigest()[:8]


def image_of(handle: Any) -> RbdImage | None:
    """Under eventlet the handle is a proxy, so its class says nothing."""
    if not hasattr(handle, "rbd_image"):
        return None
    user = handle.rbd_user or "admin"
    return RbdImage(handle.rbd_conf, user, handle.rbd_pool, handle.rbd_image.name)


class _Image:
    """Its calls block, so under eventlet they run on a native thread, and must not log."""

    def __init__(self, client: Any, name: str) -> None:
        self._rbd, self._ioctx, self._name = client.rbd, client.ioctx, name

    def parent(self) -> tuple[str, str, str] | None:
        with self._open(read_only=True) as image, contextlib.suppress(self._rbd.ImageNotFound):
            pool, name, snapshot = image.parent_info()
            return pool, name, snapshot
        return None

    def snapshots(self) -> dict[str, int]:
        with self._open(read_only=True) as image:
            return {each["name"]: each["id"] for each in image.list_snaps()}

    def take(self, snapshot: str) -> None:
        with self._open() as image:
            image.create_snap(snapshot)

    def remove(self, snapshot: str) -> None:
        with self._open() as image, contextlib.suppress(self._rbd.ImageNotFound):
            if image.is_protected_snap(snapshot):
                image.unprotect_snap(snapshot)  # Ceph refuses this while it has a clone
            image.remove_snap(snapshot)

    def _open(self, *, read_only: bool = False) -> Any:
        return self._rbd.Image(self._ioctx, self._name, read_only=read_only)


class Bases:
    """Of one volume. `handle` is of that volume, or of Cinder's temporary clone of it."""

    def __init__(self, handle: Any, volume: Any) -> None:
        self._client = handle.rbd_image.client
        self._name: str = volume.name
        self._image = utils.tpool_wrap(_Image(self._client, self._name))

    def take(self, handed: RbdImage, backup_id: str) -> RbdImage:
        """What to read in place of `handed`. It holds the same, and has the volume's history."""
        image, base = handed, base_name(backup_id)
        with _forgiven(f"take an RBD snapshot of {self._name}"):
            if handed.name != self._name:
                parent = utils.tpool_wrap(_Image(self._client, handed.name)).parent()
                if parent is None or parent[:2] != (handed.pool, self._name):
                    return handed  # a full copy, as with rbd_max_clone_depth = 0
                image = replace(handed, name=self._name, snapshot=parent[2])
            self._image.take(base)
            return replace(image, snapshot=image.snapshot or base, base=base)
        return image

    def nearest(self, earlier: Sequence[Row], image: RbdImage) -> Row | None:
        """The backup whose RBD snapshot is the latest that a diff to `image` can count from."""
        with _forgiven(f"list the RBD snapshots of {self._name}"):
            ids = self._image.snapshots()
            usable = [
                (ids[name], -place)
                for place, row in enumerate(earlier)
                for name in (base_name(row.id), _users_snapshot(row))
                if name in ids and ids[name] <= ids.get(image.snapshot, 0)
            ]
            return earlier[-max(usable)[1]] if usable else None
        return None

    def tidy(self, is_spent: Callable[[str], bool]) -> None:
        """Remove the bases of the backups that `is_spent` picks, and what clones have left."""
        with _forgiven(f"list the RBD snapshots of {self._name}"):
            for name in self._image.snapshots():
                base, clone = _BASE.fullmatch(name), _OF_A_CLONE.fullmatch(name)
                if (base and is_spent(base[1])) or (clone and _is_deleted_clone(clone[1])):
                    with _forgiven(f"remove {self._name}@{name}"):
                        self._image.remove(name)


@contextlib.contextmanager
def tracked(
    order: BackUp, handle: Any, volume: Any, backup: Row, earlier: Sequence[Row]
) -> Iterator[BackUp]:
    """On RBD, the order with a new base. That replaces the others unless the context fails."""
    if order.image is None:
        yield order
        return
    bases = Bases(handle, volume)
    try:
        image = bases.take(order.image, backup.id)
        parent = bases.nearest(earlier, image)
        yield replace(order, image=image, parent=rows.name_of(parent) if parent else order.parent)
    except BaseException:
        bases.tidy(lambda owner: owner == backup.id)
        raise
    else:
        bases.tidy(lambda owner: owner != backup.id and rows.status_of(owner) != "creating")
    finally:
        if backup.temp_volume_id and not backup.snapshot_id:
            _tidy_after_clone(volume.id, backend_of(volume), backup.temp_volume_id)


def tidy_detached(volume_id: str, backend: str, is_spent: Callable[[str], bool]) -> None:
    """As `Bases.tidy`, where Cinder has handed no volume over. On RBD, this exports nothing."""
    admin = context.get_admin_context()
    with _forgiven(f"reach volume {volume_id}"), contextlib.suppress(exception.VolumeNotFound):
        volume = objects.Volume.get_by_id(admin, volume_id)
        if backend_of(volume) != backend or volume.status == "deleting":
            return
        details = rpcapi.VolumeAPI().initialize_connection(admin, volume, {})
        connector = volume_utils.brick_get_connector("rbd", conn=details)
        device = connector.connect_volume(details["data"])
        try:
            Bases(device["path"], volume).tidy(is_spent)
        finally:
            connector.disconnect_volume(details["data"], device)


def _tidy_after_clone(volume_id: str, backend: str, clone_id: str) -> None:
    """Cinder 29 leaves its clone's snapshot, which would keep the volume from being removed."""

    def wait_and_tidy() -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_CLONE_TO_GO
        with _forgiven(f"wait for volume {clone_id} to go"):
            while time.monotonic() < deadline:
                time.sleep(0.5)
                if _is_deleted_clone(clone_id):
                    tidy_detached(volume_id, backend, lambda _: False)
                    return

    threading.Thread(target=wait_and_tidy, name="blockhaul-tidy", daemon=True).start()


def _users_snapshot(row: Row) -> str | None:
    return row.snapshot_id and str(objects.Snapshot(id=row.snapshot_id).name)


def _is_deleted_clone(volume_id: str) -> bool:
    """Whether it was one of Cinder's temporary volumes, and Cinder is done with it."""
    try:
        volume = objects.Volume.get_by_id(context.get_admin_context(read_deleted="yes"), volume_id)
    except exception.VolumeNotFound:
        return False
    return bool(volume.deleted and not volume.use_quota)


@contextlib.contextmanager
def _forgiven(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        LOG.warning("cannot %s: %s. The volume's next backup will try again", action, error)
