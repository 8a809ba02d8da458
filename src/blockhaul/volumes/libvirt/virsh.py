"""Talking to libvirt through `virsh`.

Unlike a call into the library, a process can be given a time-out, and the same commands can be
left with a shell that outlives us.
"""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit
from xml.etree import ElementTree

from blockhaul.runtime.environment import for_tool
from blockhaul.runtime.errors import VolumeError

TIMEOUT = 120
_PLAIN = {"LC_ALL": "C.UTF-8", "LANGUAGE": "", "VIRSH_DEBUG": "4"}  # messages are matched


class RefusedError(VolumeError):
    """virsh ran, and failed."""

    def __init__(self, command: str, output: str) -> None:
        self.reason = reason_in(output)
        step = "see libvirt's log"
        if "failed to connect" in output:
            step = "check that libvirt runs, and LIBVIRT_DEFAULT_URI"
        super().__init__(f"virsh {command} failed: {self.reason}; {step}")


def reason_in(output: str) -> str:
    lines = [line.removeprefix("error: ").strip() for line in output.splitlines()]
    return ": ".join(filter(None, lines)) or "it gave no reason"


def virsh(*arguments: str, text: str = "", uri: str | None = None) -> str:
    try:
        done = subprocess.run(
            ["virsh", *([f"--connect={uri}"] if uri else []), *arguments],
            input=text.encode(),
            capture_output=True,
            env=for_tool(**_PLAIN),
            timeout=TIMEOUT,
            start_new_session=True,  # Ctrl-C is for us
        )
    except FileNotFoundError:
        raise VolumeError(
            "virsh is not on PATH; install libvirt-clients (Debian) or libvirt-client (Fedora)"
        ) from None
    except subprocess.TimeoutExpired:
        raise VolumeError(
            f"libvirt did not answer virsh {arguments[0]} within {TIMEOUT} s; see its log"
        ) from None
    if done.returncode:
        raise RefusedError(arguments[0], done.stderr.decode(errors="replace"))
    return os.fsdecode(done.stdout)


def domain_names() -> dict[str, str]:
    """By UUID."""
    lines = virsh("list", "--all", "--uuid", "--name").split("\n")
    return {line[:36]: line[37:] for line in lines if line}


@dataclass(frozen=True)
class Domain:
    name: str
    uuid: str
    uri: str

    @property
    def label(self) -> str:
        return f"libvirt:{self.name}"

    def run(self, command: str, *arguments: str, text: str = "") -> str:
        return virsh(command, f"--domain={self.uuid}", *arguments, text=text, uri=self.uri)

    def xml(self, command: str, *arguments: str) -> ElementTree.Element:
        text = self.run(command, *arguments)
        try:
            return ElementTree.fromstring(os.fsencode(text))
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise VolumeError(
                f"`virsh {command}` printed no XML for {self.label} ({error}); "
                "run it to see what it prints"
            ) from None

    def shell(self, command: str, arguments: Sequence[str] = (), timeout: int = TIMEOUT) -> str:
        """`run` as a shell command. Its status is 124 if it timed out."""
        settings = [f"{name}={value}" for name, value in _PLAIN.items()]
        words = ["virsh", f"--connect={self.uri}", command, f"--domain={self.uuid}", *arguments]
        return shlex.join(["env", *settings, "timeout", str(timeout), *words])

    def state(self) -> str:
        """Such as "running (booted)" or "paused (I/O error)"."""
        return self.run("domstate", "--reason").strip()


def find_domain(name: str) -> Domain:
    # The default is pinned: virsh probes for it, and could come to another answer later.
    uri = virsh("uri").strip()
    parts = urlsplit(uri)
    if parts.hostname or parts.scheme.partition("+")[0] != "qemu":
        raise VolumeError(
            "libvirt's connection is not to QEMU on this host; run blockhaul on the VM's host, "
            "with LIBVIRT_DEFAULT_URI=qemu:///system or qemu:///session"
        )
    # virsh itself would take a name such as "2" for the number of another domain.
    names = domain_names()
    uuid = next((uuid for uuid in names if names[uuid] == name), name.lower())
    if uuid not in names:
        raise VolumeError(
            f"there is no domain {name} in {parts.scheme}://{parts.path}; "
            "check `virsh list --all` and LIBVIRT_DEFAULT_URI"
        )
    return Domain(names[uuid], uuid, uri)
