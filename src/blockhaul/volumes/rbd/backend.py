"""The entry to rbd: locators."""

import contextlib
import errno
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.rbd.cluster import connect
from blockhaul.volumes.rbd.image import find_image
from blockhaul.volumes.rbd.library import CephError
from blockhaul.volumes.rbd.place import Place
from blockhaul.volumes.rbd.source import RbdSource
from blockhaul.volumes.rbd.spec import Spec
from blockhaul.volumes.rbd.target import PARTIAL, open_target


def _matches(pattern: str) -> list[str]:
    spec = Spec.parse(pattern)
    if _is_pattern(spec.pool) or _is_pattern(spec.snapshot or ""):
        raise UsageError("only a namespace or an image can be a pattern; spell the rest out")
    with connect() as cluster:

        def find() -> list[str]:
            namespaces = [spec.namespace]
            if _is_pattern(spec.namespace):
                known = Place(cluster, spec.pool, "").namespaces()
                namespaces = [name for name in known if fnmatchcase(name, spec.namespace)]
            return [
                replace(spec, namespace=namespace, image=image).locator
                for namespace in namespaces
                for image in Place(cluster, spec.pool, namespace).images()
                if fnmatchcase(image, spec.image) and not image.startswith(PARTIAL)
            ]

        return cluster.run("list the images", find)


def _sizes(locators: Sequence[str]) -> Iterator[tuple[str, int]]:
    with connect() as cluster:
        place_of = functools.cache(functools.partial(Place, cluster))

        def size_of(spec: Spec) -> int | None:
            if (image := find_image(place_of(spec.pool, spec.namespace), spec.image)) is None:
                return None
            with contextlib.closing(image):
                if spec.snapshot is None:
                    return image.size()
                return next((s.size for s in image.snapshots() if s.name == spec.snapshot), None)

        for locator in locators:
            try:
                size = cluster.run(
                    f"open {locator}", functools.partial(size_of, Spec.parse(locator))
                )
            except VolumeError as error:
                if isinstance(error, CephError) and error.code == errno.ETIMEDOUT:
                    raise  # each of the others would wait as long
                continue
            if size is not None:
                yield locator, size


def _is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


BACKEND = Backend(RbdSource, open_target, _matches, _sizes, maps_once=True, keeps_unflushed=True)
