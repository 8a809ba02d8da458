"""A pool, or a namespace in one: where images are listed, made and removed."""

import errno
import os

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.rbd.cluster import Cluster
from blockhaul.volumes.rbd.library import ffi, text


def pool_named(cluster: Cluster, pool_id: int) -> str:
    name = ffi.new("char[]", 1024)
    result = cluster.library.rados_pool_reverse_lookup(cluster.handle, pool_id, name, len(name))
    cluster.check(result, f"find the pool with the id {pool_id}")
    return text(name)


class Place:
    """It is open for as long as the cluster is."""

    def __init__(self, cluster: Cluster, pool: str, namespace: str) -> None:
        self.cluster = cluster
        self.namespace = namespace
        self.label = path_text(f"{pool}/{namespace}" if namespace else pool)
        self._library = library = cluster.library
        handle = ffi.new("void **")
        result = library.rados_ioctx_create(cluster.handle, os.fsencode(pool), handle)
        if result == -errno.ENOENT:
            raise VolumeError(f"there is no pool {path_text(pool)}; see `ceph osd pool ls`")
        cluster.check(result, f"open the pool {path_text(pool)}")
        self.handle = handle[0]
        cluster.closing.callback(library.rados_ioctx_destroy, self.handle)
        self.pool_id: int = library.rados_ioctx_get_id(self.handle)
        if namespace:
            exists = ffi.new("bool *")
            # A user who is confined to the namespace may not be allowed to ask.
            result = library.rbd_namespace_exists(self.handle, os.fsencode(namespace), exists)
            if result != -errno.EPERM:
                cluster.check(result, f"look for {self.label}")
                if not exists[0]:
                    raise VolumeError(f"there is no namespace {self.label}; see `rbd namespace ls`")
            library.rados_ioctx_set_namespace(self.handle, os.fsencode(namespace))

    def images(self) -> list[str]:
        count, result = ffi.new("size_t *", 1024), -errno.ERANGE
        while result == -errno.ERANGE:
            found = ffi.new("image_spec[]", count[0])
            result = self._library.rbd_list2(self.handle, found, count)
        self.cluster.check(result, f"list the images in {self.label}")
        names = [text(image.name) for image in found[0 : count[0]]]
        self._library.rbd_image_spec_list_cleanup(found, count[0])
        return names

    def namespaces(self) -> list[str]:
        size, result = ffi.new("size_t *", 4096), -errno.ERANGE
        while result == -errno.ERANGE:
            found = ffi.new("char[]", size[0])
            result = self._library.rbd_namespace_list(self.handle, found, size)
        self.cluster.check(result, f"list the namespaces in {self.label}")
        return [os.fsdecode(name) for name in ffi.buffer(found)[:].split(b"\0") if name]

    def create(self, name: str, size: int) -> bool:
        """With the cluster's default features and layout. False if the name is taken."""
        result = self._library.rbd_create(self.handle, os.fsencode(name), size, ffi.new("int *"))
        if result != -errno.EEXIST:
            self.cluster.check(result, f"create an image of {size} bytes in {self.label}")
        return not result

    def rename(self, old: str, new: str) -> None:
        result = self._library.rbd_rename(self.handle, os.fsencode(old), os.fsencode(new))
        if result == -errno.EEXIST:
            raise VolumeError(f"{self.describe(new)} was made meanwhile; choose another target")
        self.cluster.check(result, f"give {self.describe(new)} its name")

    def remove(self, name: str) -> None:
        result = self._library.rbd_remove(self.handle, os.fsencode(name))
        if result != -errno.ENOENT:
            self.cluster.check(result, f"remove {self.describe(name)}")

    def describe(self, name: str) -> str:
        return f"rbd:{self.label}/{path_text(name)}"
