"""Serves `Ceph.call` through Ceph's own Python binding, which shares no code with blockhaul's."""

import hashlib
import pickle
import sys

import rados
import rbd


class Client:
    def __init__(self):
        settings = {"client_mount_timeout": "60", "rbd_default_clone_format": "2"}
        self.cluster = rados.Rados(conffile="", conf=settings)
        self.cluster.connect()
        self.held = {}

    def place(self, path):
        pool, *namespace, name = path.split("/")
        place = self.cluster.open_ioctx(pool)
        place.set_namespace("".join(namespace))
        return place, name

    def call(self, path, method, arguments, options):
        if not path:
            return getattr(self.cluster, method)(*arguments, **options)
        if method == "release":
            return self.held.pop(path).close()
        place, name = self.place(path)
        if method == "hold":  # as a running guest does; later calls go through this handle
            self.held[path] = rbd.Image(place, name)
            return None
        with place:
            if method == "clone":  # this path, from another
                parent_place, parent = self.place(arguments[0])
                with parent_place:
                    return rbd.RBD().clone(
                        parent_place, parent, arguments[1], place, name, **options
                    )
            if method == "execute":  # on an object, and not an image
                return place.execute(name, *arguments)
            if not name:
                return getattr(rbd.RBD(), method)(place, *arguments, **options)
            if path in self.held:
                return self.use(self.held[path], method, arguments)
            with rbd.Image(place, name) as image:
                return self.use(image, method, arguments)

    @staticmethod
    def use(image, method, arguments):
        if method == "content":
            return content(image)
        result = getattr(image, method)(*arguments)
        image.flush()
        return list(result) if method in ("list_snaps", "watchers_list") else result


def content(image):
    """The size, and the SHA-1 of each MiB that is not all zeros."""
    size, step, starts = image.size(), 1 << 20, set()

    def note(offset, length, exists):
        starts.update(range(offset - offset % step, offset + length, step))

    image.diff_iterate(0, size, None, note)
    blocks = ((at, image.read(at, min(step, size - at))) for at in sorted(starts))
    zeros = bytes(step)
    return size, {at: hashlib.sha1(it).hexdigest() for at, it in blocks if not zeros.startswith(it)}


def serve():
    client = Client()
    while sys.stdin.buffer.peek():
        try:
            reply = None, client.call(*pickle.load(sys.stdin.buffer))
        except Exception as error:
            reply = repr(error), None
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
