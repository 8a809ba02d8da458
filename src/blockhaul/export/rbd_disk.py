"""An RBD image as a disk that several gateways may serve at once."""

import contextlib
from collections.abc import Iterator

from blockhaul.export.disk import Disk
from blockhaul.export.volume_disk import VolumeDisk, identity_of
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.volumes.rbd.cluster import connect
from blockhaul.volumes.rbd.image import EXCLUSIVE_LOCK, find_image, open_image
from blockhaul.volumes.rbd.place import Place
from blockhaul.volumes.rbd.spec import Spec
from blockhaul.volumes.rbd.volume import TargetVolume


@contextlib.contextmanager
def writable_image(spec: Spec, job: Job) -> Iterator[Disk]:
    """librbd caches nothing here, and takes the image's lock only while no other client asks."""
    with connect(job.sleep) as cluster:

        def open_volume() -> TargetVolume:
            place = Place(cluster, spec.pool, spec.namespace)
            if (found := find_image(place, spec.image)) is None:
                raise VolumeError(f"there is no image {spec.identity}; see `rbd ls {place.label}`")
            image = open_image(place, found.kept_open().id, found.label, writable=True).kept_open()
            if watchers := image.other_watchers():
                slow = ". Its feature exclusive-lock makes two writers slow"
                job.warn(
                    f"{image.label} is also open on {watchers[0]}, or was within the last 30 s; "
                    "check that this is another gateway, and no machine that takes it for its own"
                    + slow
                    * bool(image.features() & EXCLUSIVE_LOCK)
                )
            return TargetVolume(image, job.warn)

        volume = cluster.run(f"open {spec.identity}", open_volume)
        disk = VolumeDisk(volume, identity_of("rbd", volume.unique_id), writable=True)
        try:
            yield disk
        finally:
            disk.flush()
