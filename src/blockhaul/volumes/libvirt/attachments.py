"""What a VM is besides its disks: its definition, its UEFI variables and its TPM's state."""

import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import explained
from blockhaul.volumes.libvirt.description import Description, attribute
from blockhaul.volumes.libvirt.virsh import Domain

_LARGEST = 64 * MIB
_TRIES = 5


def definitions(domain: Domain, description: Description) -> dict[str, bytes]:
    # Without --security-info, a restored VM's console would have no password.
    kinds = {"domain.xml": "--inactive"}
    if description.is_active:
        kinds["running.xml"] = "--migratable"
    return {
        name: os.fsencode(domain.run("dumpxml", option, "--security-info"))
        for name, option in kinds.items()
    }


def firmware_state(
    domain: Domain, description: Description, warn: Callable[[str], None]
) -> dict[str, bytes]:
    """It is quick, so that it can be called at the instant."""
    root, found = description.root, {}

    def missing(what: str) -> None:
        if description.is_active:  # one that has never run has none yet
            warn(f"the {what} of {domain.label} was not found on this host, and is not backed up")

    if (nvram := root.find("os/nvram")) is not None:
        path = attribute(nvram, "source", "file") or (nvram.text or "").strip()
        if path and (content := _read(Path(path))) is not None:
            found["nvram"] = content
        else:
            missing("NVRAM")
    for backend in root.iterfind("devices/tpm/backend"):
        version = "tpm1.2" if backend.get("version") == "1.2" else "tpm2"
        place = Path(attribute(backend, "source", "path") or _tpm_root(domain) / version)
        files = _files(place) if backend.get("type") == "emulator" else []
        for file in files:
            if (content := _read(file)) is not None:
                found[f"tpm.{path_text(file.name)}"] = content
        if not files:
            missing("TPM state")
    return found


def _tpm_root(domain: Domain) -> Path:
    if urlsplit(domain.uri).path == "/session":
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return Path(config, "libvirt/qemu/swtpm", domain.uuid)
    return Path("/var/lib/libvirt/swtpm", domain.uuid)


def _files(place: Path) -> list[Path]:
    with explained(f"list the TPM state in {path_text(place)}"):
        if place.is_dir():
            found = sorted(place.iterdir())
            return [path for path in found if path.is_file() and path.name != ".lock"]
        return [place] if place.exists() else []


def _read(path: Path) -> bytes | None:
    """Nothing holds these files still, so one is read until it is the same twice."""
    last = None
    with explained(f"read {path_text(path)}"):
        for _ in range(_TRIES):
            try:
                with path.open("rb") as file:
                    content = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST) + 1)
            except FileNotFoundError:
                return None
            if content == last:
                return content
            last = content
    raise VolumeError(f"{path_text(path)} keeps changing; back up once the VM has booted")
