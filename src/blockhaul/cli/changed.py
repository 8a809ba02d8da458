"""Reading the JSON list that `--changed` names."""

import contextlib
import json
import sys
from typing import Any

from blockhaul.api import Extent, UsageError

MAX_FILE_SIZE = 256 << 20
_SHAPE = 'it must be a JSON list such as [{"offset": 0, "length": 4096}]'


def read_changed(path: str) -> list[Extent]:
    """Other fields, such as the `exists` of `rbd diff`, are ignored: each range is read."""
    if path == "-" and not sys.stdin:
        raise UsageError("stdin is closed; give --changed a file")
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(content) > MAX_FILE_SIZE:
        raise UsageError(f"{path} has more than {MAX_FILE_SIZE >> 20} MiB; merge its neighbours")
    try:
        items = json.loads(content, object_pairs_hook=_extent)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} ({error}); {_SHAPE}") from None
    if not isinstance(items, list):
        raise UsageError(f"{path} holds no list; {_SHAPE}")
    for position, item in enumerate(items, 1):
        if not isinstance(item, Extent):
            raise UsageError(f'item {position} of {path} lacks "offset" or "length"; {_SHAPE}')
    return items


def _extent(pairs: list[tuple[str, Any]]) -> Extent | None:
    fields = {name.lower(): value for name, value in pairs}
    if len(fields) < len(pairs):  # keeping either value could hide a change
        raise ValueError("an object has a field twice")
    if "start" in fields:  # in `qemu-img map`, "offset" is a place in the image file
        raise ValueError('an object has "start"; put its place in the volume in "offset" alone')
    if "offset" in fields and "length" in fields:
        return Extent(fields["offset"], fields["length"])
    return None
