"""Freezing a guest's filesystems through its agent. A shell that outlives us thaws them."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.guard import Guard
from blockhaul.volumes.libvirt.description import Description
from blockhaul.volumes.libvirt.virsh import Domain, reason_in

TIMEOUT = 60
_THAWS = 10
_MARK = "frozen"

_FREEZE = """
cd {folder} && : >{mark} || exit 1
{freeze} >freeze.log 2>&1
status=$?
# An agent refuses to freeze twice. That freeze is someone else's, and not ours to end.
if grep -Eq 'has been disabled|is in frozen state' freeze.log; then mv {mark} theirs; fi
echo $status >freeze.status
exit $status
"""
# A freeze that timed out may still happen, and libvirt lets no thaw through until it has.
# The folder may be gone, if we were killed and another process has cleared up.
_THAW = """
test -e {folder}/theirs && exit 0
case $(cat {folder}/freeze.status 2>/dev/null) in 1) tries=3 ;; *) tries={tries} ;; esac
while :; do
    said=$({thaw} 2>&1) && break
    case $said in *'domain is not running'* | *'failed to get domain'*) break ;; esac
    tries=$((tries - 1))
    if test $tries = 0; then break; fi
    sleep 1
done
echo "$said" 2>/dev/null >{folder}/thaw.log
test $tries != 0 && rm -f {folder}/{mark}
"""


@dataclass
class Freeze:
    worked: bool = False
    """Known once the context has ended."""


@contextlib.contextmanager
def frozen(
    domain: Domain, description: Description, folder: Path, warn: Callable[[str], None]
) -> Iterator[Freeze]:
    def settle_for_less(reason: str) -> None:
        warn(f"the backup of {domain.label} is only crash-consistent, because {reason}")

    freeze = Freeze()
    if not description.has_agent:
        settle_for_less("no guest agent is connected; run qemu-guest-agent in the guest")
        yield freeze
        return
    guard = Guard(_script(_FREEZE, domain, folder), _script(_THAW, domain, folder))
    status = 0
    try:
        status = guard.first_status()
        yield freeze
    finally:
        if guard.finish():
            alarm = (
                f"{domain.label} may still be frozen: {reason_in(_log(folder, 'thaw'))}; "
                f"run `virsh domfsthaw {domain.uuid}`"
            )
            if status != 1:
                raise VolumeError(alarm)
            warn(alarm)  # libvirt says the same of a freeze that is late and of one never sent
    if status:
        said = f"no answer in {TIMEOUT} s" if status == 124 else reason_in(_log(folder, "freeze"))
        settle_for_less(f"its agent did not freeze it: {said}")
    elif not _count(folder, "freeze"):
        settle_for_less("its agent found no filesystem to freeze")
    elif not _count(folder, "thaw"):
        settle_for_less("it was thawed too early")
    else:
        freeze.worked = True


def thaw_if_left_frozen(domain: Domain, folder: Path) -> None:
    """For a run that was killed together with its shell."""
    if (folder / _MARK).exists():
        Guard(":", _script(_THAW, domain, folder)).finish()


def _script(template: str, domain: Domain, folder: Path) -> str:
    return template.format(
        folder=shlex.quote(str(folder)),
        mark=_MARK,
        tries=_THAWS,
        freeze=domain.shell("domfsfreeze", timeout=TIMEOUT),
        thaw=domain.shell("domfsthaw", timeout=TIMEOUT),
    )


def _log(folder: Path, step: str) -> str:
    with contextlib.suppress(OSError):
        return (folder / f"{step}.log").read_text(errors="replace")
    return ""


def _count(folder: Path, step: str) -> int:
    match = re.search(r"^(?:Froze|Thawed) (\d+) filesystem", _log(folder, step), re.MULTILINE)
    return int(match[1]) if match else 0
