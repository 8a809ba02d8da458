"""Configuring a client as Ceph's own tools do, with time-outs where Ceph would wait for ever."""

import errno
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.rbd.library import CephError, ffi, load, text

_CONNECT_SECONDS = 15
_CEPH_CONNECT_SECONDS = 300
_REQUEST_SECONDS = 60  # outlasts the failure of an OSD, which takes some 25 s to be noticed


class Timeouts(NamedTuple):
    connect: float
    request: float


class EarlyArguments(NamedTuple):
    """What librados must be told, since it does not take these from CEPH_ARGS itself."""

    user: str = "client.admin"
    cluster: str | None = None
    conf: str | None = None

    @classmethod
    def parse(cls, arguments: str) -> "EarlyArguments":
        found, words = cls(), iter(arguments.split())
        for word in words:
            option, equals, value = word.partition("=")
            if option in ("--id", "--user"):
                found = found._replace(user=f"client.{value if equals else next(words, '')}")
            elif option in ("--name", "-n"):
                found = found._replace(user=value if equals else next(words, ""))
            elif option == "--cluster":
                found = found._replace(cluster=value if equals else next(words, ""))
            elif option in ("--conf", "-c"):
                found = found._replace(conf=value if equals else next(words, ""))
        return found


@dataclass(frozen=True)
class CephLogin:
    """In place of CEPH_CONF and the user in CEPH_ARGS, for a process with several clusters."""

    conf: str
    user: str = "admin"

    def arguments(self) -> EarlyArguments:
        return EarlyArguments(f"client.{self.user}", conf=self.conf)


def new_client(early: EarlyArguments) -> Any:
    handle = ffi.new("void **")
    cluster = os.fsencode(early.cluster) if early.cluster else ffi.NULL
    if load().rados_create2(handle, cluster, os.fsencode(early.user), 0):
        raise VolumeError("the user in CEPH_ARGS is no Ceph name; write --id NAME")
    return handle[0]


def configure(client: Any, early: EarlyArguments) -> Timeouts:
    library = load()
    named = early.conf or os.environ.get("CEPH_CONF")
    result = library.rados_conf_read_file(client, os.fsencode(named) if named else ffi.NULL)
    if result and (named or result != -errno.ENOENT):  # CEPH_ARGS alone can be enough
        step = "check the file, and CEPH_CONF"
        raise CephError(f"read {named or 'the Ceph configuration'}", -result, step)
    if library.rados_conf_parse_env(client, ffi.NULL):
        # It may hold a key, so it is not repeated.
        raise VolumeError("Ceph does not understand CEPH_ARGS; check its options and their values")

    def seconds(option: bytes, unset: float, default: int) -> float:
        value = ffi.new("char[64]")
        library.rados_conf_get(client, option, value, len(value))
        if float(text(value)) not in (0, unset):
            return float(text(value))
        library.rados_conf_set(client, option, b"%d" % default)
        return default

    library.rados_conf_set(client, b"rbd_cache", b"false")  # it would only add a copy
    seconds(b"rados_mon_op_timeout", 0, _REQUEST_SECONDS)
    return Timeouts(
        seconds(b"client_mount_timeout", _CEPH_CONNECT_SECONDS, _CONNECT_SECONDS),
        seconds(b"rados_osd_op_timeout", 0, _REQUEST_SECONDS),
    )
