"""Whether the spoke's file allows what an order asks for. Every order passes here first."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from blockhaul.api import Source
from blockhaul.fleet.protocol import Backup, Kind, Restore
from blockhaul.fleet.spoke.discovery import find, source_of
from blockhaul.fleet.spoke.engine import JobError
from blockhaul.fleet.spoke.patterns import IMAGES, overlap, split_kind
from blockhaul.fleet.spoke.repositories import KnownRepository
from blockhaul.fleet.spoke.settings import Settings, TargetRule

_LOOK_UP_EVERY = 0.1

Waiting = Callable[[], None]
"""Called while a job waits for a place. It raises to end the wait."""


class Gate:
    """Safe to call from many threads."""

    def __init__(self, settings: Settings, prefix: str) -> None:
        self._settings = settings
        self._prefix = prefix
        self._changed = threading.Condition()
        self._in_use: list[tuple[str, bool]] = []

    def repository(self, name: str, kind: Kind) -> KnownRepository:
        if (known := self._settings.repositories.get(name)) is None:
            raise _refusal(f"has no repository {name!r:.200}", "add it to [repositories]")
        if kind not in known.allow:
            raise _refusal(f"allows no {kind} in {name!r}", "add that to its `allow`")
        return known

    def command(self, name: str | None) -> str | None:
        if name is not None and name not in self._settings.commands:
            raise _refusal(f"has no command {name!r:.200}", "add it to [commands]")
        return name and self._settings.commands[name]

    @contextlib.contextmanager
    def source(self, task: Backup, waiting: Waiting) -> Iterator[Source]:
        problem = None
        for rule in (rule for rule in self._settings.sources if rule.pattern.fits(task.source)):
            pattern = rule.pattern
            is_exposed = pattern.is_path and not pattern.is_exact
            place = pattern.place_of(task.source) if is_exposed else None
            with self._using(place, waiting, writing=False):
                for found in find(rule, self._prefix, only=task.source):
                    if isinstance(found, str):
                        problem = problem or found
                    elif found.name == task.name:  # or it could push another's history out
                        yield source_of(rule, task.source)
                        return
                    else:
                        problem = f"its snapshots are named {found.name}, not {task.name!r:.200}"
        if problem:
            raise JobError(problem, retryable=True)
        raise _refusal(f"offers no source {task.source!r:.200}", "check that it exists and fits")

    @contextlib.contextmanager
    def target(self, task: Restore, waiting: Waiting) -> Iterator[None]:
        # A final slash asks for a directory.
        locator = task.target.removesuffix("/") if task.target.startswith("/") else task.target
        rules = [rule for rule in self._settings.targets if rule.pattern.fits(locator)]
        if not rules:
            kind, path = split_kind(locator)
            if kind in ("", *IMAGES) and not path.startswith("/"):
                raise JobError(
                    f"the spoke's file allows no target {task.target!r:.200}, which is a relative "
                    "path; give it in full, as the spoke sees it"
                )
            raise _refusal(f"allows no target {task.target!r:.200}", "add it to [[targets]]")
        if not (rule := next((each for each in rules if each.overwrite >= task.overwrite), None)):
            raise _refusal(f"lets nothing overwrite {locator}", "set overwrite = true for it")
        place = rule.pattern.place_of(locator) if rule.pattern.is_path else None
        with self._using(place, waiting, writing=True):
            if place:
                self._check_place(rule, locator, place)
            yield

    def _check_place(self, rule: TargetRule, locator: str, place: str) -> None:
        settings = self._settings
        if obstacle := rule.pattern.obstacle(locator, writing=True):
            raise JobError(f"{obstacle}, which may lead out of the allowed targets; choose another")
        own = [settings.path, settings.state, settings.ca_file, settings.token_file]
        own += [path for each in settings.repositories.values() for path in each.local_paths()]
        for path in filter(None, own):
            folder, name = os.path.split(path)
            as_named = os.path.join(os.path.realpath(folder), name)
            if overlap(place, os.path.realpath(path)) or overlap(place, as_named):
                raise JobError(f"{locator} would touch the spoke's own {path}; choose another")
        opened = [each.pattern for each in settings.sources]
        opened += [each.pattern for each in settings.targets if each.overwrite]
        for image in (each for each in opened if each.kind in IMAGES and not rule.pattern.kind):
            if image.reaches_into(place):
                raise JobError(
                    f"what is written to {locator} could then be opened as {image.text}, and an "
                    f"image can name any other file; restore to {image.kind}PATH, or elsewhere"
                )

    @contextlib.contextmanager
    def _using(self, place: str | None, waiting: Waiting, *, writing: bool) -> Iterator[None]:
        """Or a restore could make a link in a path between another job's check and its use."""
        if place is None:
            yield
            return
        with self._changed:
            while any((writing or w) and overlap(place, other) for other, w in self._in_use):
                waiting()
                self._changed.wait(_LOOK_UP_EVERY)
            self._in_use.append((place, writing))
        try:
            yield
        finally:
            with self._changed:
                self._in_use.remove((place, writing))
                self._changed.notify_all()


def _refusal(problem: str, step: str) -> JobError:
    return JobError(f"the spoke's file {problem}; {step}, on the spoke")
