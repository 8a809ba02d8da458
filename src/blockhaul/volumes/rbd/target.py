"""Opening an image for a restore. A new one has another name until it is whole."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from blake3 import blake3

from blockhaul.runtime.errors import BusyError, UsageError, VolumeError
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.rbd.claim import claim_in_cluster
from blockhaul.volumes.rbd.cluster import connect
from blockhaul.volumes.rbd.image import Image, find_image, open_image
from blockhaul.volumes.rbd.place import Place
from blockhaul.volumes.rbd.settings import CephLogin
from blockhaul.volumes.rbd.spec import Spec
from blockhaul.volumes.rbd.volume import MappedTarget, TargetVolume
from blockhaul.volumes.target import in_use, needs_overwrite

PARTIAL = "blockhaul-partial-"

_WATCH_LAPSES_WITHIN = 60  # seconds; 30 by default


@contextlib.contextmanager
def open_target(locator: str, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    spec = Spec.parse(locator)
    if spec.snapshot is not None:
        raise UsageError(f"an RBD snapshot cannot be written; restore to {spec.identity}")
    with connect(job.sleep) as cluster:
        action = f"open {spec.identity}"
        place = cluster.run(action, lambda: Place(cluster, spec.pool, spec.namespace))
        if image := _find(place, spec.image):
            if not rules.overwrite:
                raise needs_overwrite(spec.identity, "exists")
            volume = cluster.run(action, lambda: _prepare(image, size, rules, job), is_long=True)
            yield Target(volume, False, identity=spec.identity, changes_since=volume.changes_since)
            if not rules.dry_run:
                volume.flush()
        elif rules.dry_run:
            yield Target(None, is_new=True)
        else:
            with _create(place, spec.image, size, job) as volume:
                yield Target(volume, is_new=True)


@contextlib.contextmanager
def open_rbd_volume(
    locator: str, login: CephLogin | None, warn: Callable[[str], None]
) -> Iterator[MappedTarget]:
    """An image that exists, at the size that it has. The caller keeps other writers out."""
    spec = Spec.parse(locator)
    with connect(login=login) as cluster:
        action = f"open {spec.identity}"
        place = cluster.run(action, lambda: Place(cluster, spec.pool, spec.namespace))
        if spec.snapshot is not None or (image := _find(place, spec.image)) is None:
            raise VolumeError(f"there is no image {locator}; see `rbd ls {place.label}`")

        def open_volume() -> MappedTarget:
            writable = open_image(place, image.id, image.label, writable=True).kept_open()
            return MappedTarget(writable, warn)

        yield cluster.run(action, open_volume)


def _find(place: Place, name: str) -> Image | None:
    def find() -> Image | None:
        image = find_image(place, name)
        return image and image.kept_open()

    return place.cluster.run(f"open {place.describe(name)}", find)


def _prepare(image: Image, size: int, rules: TargetRules, job: Job) -> TargetVolume:
    if not rules.dry_run:  # first, so that of two restores at least one sees the other
        image = open_image(image.place, image.id, image.label, writable=True).kept_open()
    if not rules.force_in_use and (watchers := image.other_watchers()):
        raise in_use(image.label, f"is open on {watchers[0]}, or was within the last 30 s")
    if not rules.dry_run:
        if not rules.force_in_use:
            image.lock()
        if image.size() != size:
            image.resize(size)
    return TargetVolume(image, job.warn)


@contextlib.contextmanager
def _create(place: Place, name: str, size: int, job: Job) -> Iterator[TargetVolume]:
    cluster, label = place.cluster, place.describe(name)
    action = f"create {label}"
    # The same in each run, so that the next one finds what a killed one left.
    partial = PARTIAL + blake3(os.fsencode(name)).hexdigest(8)
    busy = BusyError(f"another restore is creating {label}; let it end, or choose another target")

    def create() -> bool:
        return cluster.run(action, lambda: place.create(partial, size))

    if not create():
        with claim_in_cluster(place, partial, "restore", busy):
            _remove_leftover(place, partial, job)
        if not create():
            raise busy
    opened: list[Image] = []

    def fill() -> TargetVolume:
        found = find_image(place, partial)
        if found is None:
            raise busy
        opened.append(open_image(place, found.kept_open().id, label, writable=True).kept_open())
        return TargetVolume(opened[0], job.warn)

    def publish() -> None:
        opened[0].flush()
        opened[0].close()
        place.rename(partial, name)

    def discard() -> None:
        for image in opened:
            with contextlib.suppress(VolumeError):
                image.close()
        place.remove(partial)

    with claim_in_cluster(place, partial, "restore", busy):
        try:
            yield cluster.run(action, fill)
            cluster.run(action, publish)
        except BaseException:
            try:
                cluster.tidy(f"remove {place.describe(partial)}", discard, is_long=True)
            except VolumeError as error:
                job.warn(f"{error}. The next restore to {label} will remove it")
            raise


def _remove_leftover(place: Place, partial: str, job: Job) -> None:
    action = f"remove {place.describe(partial)}"
    image, deadline = _find(place, partial), time.monotonic() + _WATCH_LAPSES_WITHIN
    while image and place.cluster.run(action, image.other_watchers):
        if time.monotonic() > deadline:
            raise VolumeError(f"{image.label}, left by another restore, is in use; release it")
        job.warn("waiting up to 30 s for Ceph to notice that an earlier restore was killed")
        job.sleep(0.5)
    place.cluster.run(action, lambda: place.remove(partial), is_long=True)
