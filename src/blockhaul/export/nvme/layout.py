"""The TOML file of subsystems and namespaces. It is checked whole before any source is opened."""

import os
from typing import Annotated, Any
from uuid import UUID

import msgspec

from blockhaul.export.nvme.subsystems import (
    check_identities,
    check_names,
    check_namespaces,
    check_nqn,
)
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table, read_toml, shaped
from blockhaul.runtime.text import path_text

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class NamespaceEntry(Table, frozen=True, rename="kebab"):
    """The first keys are as on the command line."""

    source: _Text
    member: _Text | None = None
    writable: bool = False
    overlay: _Text | None = None
    restore_to: _Text | None = None
    nsid: int = -1
    """Where the file gives none, `read_layout` puts in the namespace's position."""
    block_size: int = 512
    uuid: UUID | None = None


class SubsystemEntry(Table, frozen=True):
    nqn: str
    namespaces: tuple[NamespaceEntry, ...] = ()
    hosts: tuple[str, ...] = ()


class _Layout(Table, frozen=True):
    subsystems: tuple[SubsystemEntry, ...] = ()


def read_layout(path: str | os.PathLike[str]) -> tuple[SubsystemEntry, ...]:
    document, _ = read_toml(path)
    try:
        return _subsystems(document)
    except UsageError as error:
        raise UsageError(f"{path_text(path)}: {error}") from None


def _subsystems(document: dict[str, Any]) -> tuple[SubsystemEntry, ...]:
    try:
        layout = shaped(document, _Layout)
    except UsageError as error:
        raise UsageError(f"{error}; {_KEYS}") from None
    if not layout.subsystems:
        raise UsageError(f"it has no subsystem; {_KEYS}")
    check_names([subsystem.nqn for subsystem in layout.subsystems])
    subsystems = tuple(map(_checked, layout.subsystems, document["subsystems"]))
    check_identities(
        (subsystem.nqn, entry.nsid, entry.uuid)
        for subsystem in subsystems
        for entry in subsystem.namespaces
        if entry.uuid
    )
    return subsystems


def _checked(subsystem: SubsystemEntry, table: dict[str, list[dict[str, int]]]) -> SubsystemEntry:
    if "hosts" in table and not subsystem.hosts:
        raise UsageError(f"{subsystem.nqn} has no hosts; list some, or drop the key to admit all")
    for host in subsystem.hosts:
        check_nqn(host)
    namespaces = tuple(
        msgspec.structs.replace(entry, nsid=table["namespaces"][index].get("nsid", index + 1))
        for index, entry in enumerate(subsystem.namespaces)
    )
    for entry in namespaces:
        if any("\0" in text for text in msgspec.structs.astuple(entry) if isinstance(text, str)):
            raise UsageError(f"namespace {entry.nsid} of {subsystem.nqn} holds a NUL; remove it")
    check_namespaces(
        subsystem.nqn, [each.nsid for each in namespaces], (each.block_size for each in namespaces)
    )
    return msgspec.structs.replace(subsystem, namespaces=tuple(map(_expanded, namespaces)))


def _expanded(entry: NamespaceEntry) -> NamespaceEntry:
    """As a shell would, or `~/disk` would make a directory named `~`."""
    paths = {key: getattr(entry, key) for key in ("source", "overlay", "restore_to")}
    return msgspec.structs.replace(
        entry, **{key: os.path.expanduser(path) for key, path in paths.items() if path}
    )


_KEYS = (
    f"each [[subsystems]] takes {', '.join(SubsystemEntry.__struct_encode_fields__)}, and each "
    f"[[subsystems.namespaces]] takes {', '.join(NamespaceEntry.__struct_encode_fields__)}"
)
