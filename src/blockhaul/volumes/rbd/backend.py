"""The entry to rbd: locators."""

from dataclasses import replace
from fnmatch import fnmatchcase

from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.rbd.cluster import connect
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


def _is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


BACKEND = Backend(RbdSource, open_target, _matches)
