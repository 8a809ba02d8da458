"""What QEMU and qemu-img must say of the fields that we read. Their readers take that on trust."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from blockhaul.runtime.errors import VolumeError

_Size = Annotated[int, Meta(ge=0)]
_Path = Annotated[str, Meta(pattern=r"\A[^\0\ud800-\udfff]*\Z")]


class _Shape(msgspec.Struct, frozen=True, rename="kebab"):
    pass


class _StoredBitmap(_Shape, frozen=True):
    name: str
    flags: list[str]


class _Extent(_Shape, frozen=True):
    filename: _Path


class _Details(_Shape, frozen=True):
    compat: str = ""
    bitmaps: tuple[_StoredBitmap, ...] = ()
    extents: tuple[_Extent, ...] = ()


class _Specific(_Shape, frozen=True):
    data: _Details = _Details()


class _Image(_Shape, frozen=True):
    filename: _Path
    format: str
    virtual_size: _Size
    actual_size: _Size = 0
    cluster_size: _Size = 0
    format_specific: _Specific = _Specific()
    backing_image: "_Image | msgspec.UnsetType" = msgspec.UNSET

    def __post_init__(self) -> None:
        details = self.format_specific.data
        if (details.compat or details.bitmaps) and not self.cluster_size:
            raise ValueError("a qcow2 image has no cluster size")


class _Bitmap(_Shape, frozen=True):
    busy: bool
    recording: bool
    persistent: bool
    name: str = ""


class _Node(_Shape, frozen=True):
    node_name: str
    drv: str
    ro: bool
    image: _Image
    dirty_bitmaps: tuple[_Bitmap, ...] = ()


class _Stats(_Shape, frozen=True):
    node_name: str = ""
    device: str = ""
    qdev: str = ""
    parent: "_Stats | msgspec.UnsetType" = msgspec.UNSET


class _Export(_Shape, frozen=True):
    id: str
    type: str
    node_name: str


class _Job(_Shape, frozen=True):
    id: str


class _BlockJob(_Shape, frozen=True):
    device: str


class _Descriptor(_Shape, frozen=True):
    opaque: str = ""


class _Added(_Shape, frozen=True):
    fdset_id: int


class _Descriptors(_Added, frozen=True):
    fds: list[_Descriptor]


class _Status(_Shape, frozen=True):
    status: str


_RESULTS: dict[str, Any] = {
    "add-fd": _Added,
    "query-block-exports": list[_Export],
    "query-block-jobs": list[_BlockJob],
    "query-blockstats": list[_Stats],
    "query-fdsets": list[_Descriptors],
    "query-jobs": list[_Job],
    "query-named-block-nodes": list[_Node],
    "query-status": _Status,
}


def checked_result(command: str, result: Any) -> Any:
    try:
        msgspec.convert(result, _RESULTS.get(command, Any))
    except (ValueError, RecursionError) as error:
        raise VolumeError(
            f"cannot understand QEMU's answer to {command} ({error}); check that it is QEMU's "
            "own monitor"
        ) from None
    return result


def parse_chain(output: bytes, label: str) -> list[Any]:
    """Of `qemu-img info --backing-chain`."""
    try:
        chain: list[Any] = json.loads(output.decode(errors="replace"))
        msgspec.convert(chain, Annotated[list[_Image], Meta(min_length=1)])
    except (ValueError, RecursionError) as error:
        raise VolumeError(
            f"cannot understand what qemu-img says of {label} ({error}); run `qemu-img info` on it"
        ) from None
    return chain
