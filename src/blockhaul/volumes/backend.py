"""What a kind of storage offers. Each is a module that is imported only when a locator names it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from blockhaul.runtime.job import Job
from blockhaul.volumes.base import WritableVolume
from blockhaul.volumes.source import ChangesSince, Source


@dataclass(frozen=True)
class TargetRules:
    overwrite: bool = False
    force_in_use: bool = False
    dry_run: bool = False


@dataclass
class Target:
    """A volume to restore to. Except in a dry run it is large enough, and may be cut later."""

    volume: WritableVolume | None  # None for one that a dry run would create
    is_new: bool  # it reads as zeros, and is discarded unless the restore succeeds
    keeps_tail: bool = False  # it cannot be resized, and may be larger
    identity: str | None = None  # as a source
    changes_since: ChangesSince | None = None  # up to now, any resizing included
    created: str | None = None  # its locator, where the storage chose that; set by the end


@dataclass(frozen=True)
class Backend:
    """Each function takes the whole locator, as the user typed it."""

    source: Callable[[str], Source]
    """It refuses what is plainly wrong at once, and connects only in `claim`."""
    target: Callable[[str, int, TargetRules, Job], AbstractContextManager[Target]] | None = None
    """Also takes the volume's size. Every refusal comes before the first write, and if the context
    ends without an exception, the target is durable."""
    matches: Callable[[str], Iterable[str]] | None = None
    """The locators that fit a pattern."""
    sizes: Callable[[Sequence[str]], Iterable[tuple[str, int]]] | None = None
    """Of those of many locators that it can find. It claims and changes nothing."""

    # What an export must know of it.
    maps_once: bool = False
    """Its holes are looked up when it is opened, and `extents` does not follow later writes."""
    can_read_target: bool = True
    """Whether a target can be read while it is written."""
    keeps_unflushed: bool = False
    """Whether a write outlasts a kill of this process, since no helper of ours holds it back."""
