"""The repositories below the location.

One of them, `check`, stays empty. That it opens shows that the store is the right one and is
mounted, and that this host has the secret of all the others. Nothing is kept open between jobs, so
no job writes to a repository that has gone meanwhile.
"""

import contextlib
import logging
import os
import threading

from blockhaul.api import (
    BlockhaulError,
    KeyFile,
    NoRepositoryError,
    Observer,
    Password,
    Repository,
    RepositoryExistsError,
    RetryPolicy,
    Secret,
    WrongSecretError,
)
from blockhaul.cinder.messages import Settings

LOG = logging.getLogger(__name__)

_CHECK = "check"
_FIRST_CONTACT_AT_START = 15


class Repositories:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        patience = settings.retry_for
        self._retry = RetryPolicy(
            faults=patience,
            throttling=max(patience, RetryPolicy().throttling),
            first_contact=patience,
        )
        # Stretching a password takes 64 MiB, which only one job at a time may have.
        self._turn = threading.Lock() if settings.password else contextlib.nullcontext()
        self._creating = threading.Lock()

    def check(self, observer: Observer, *, may_create: bool) -> None:
        retry = RetryPolicy(faults=self._retry.faults, first_contact=_FIRST_CONTACT_AT_START)
        location = self._location(_CHECK)
        try:
            Repository.open(location, self._secret, retry=retry, observer=observer).close()
        except WrongSecretError:
            raise WrongSecretError(
                f"this host's secret does not open {location}; give every host the "
                "[blockhaul] key_file or password of the one that made it"
            ) from None
        except NoRepositoryError:
            if not may_create:
                raise self._store_is_gone() from None
            if self._settings.may_generate_key:
                KeyFile.generate(self._settings.key_file)
            self._create(_CHECK, observer).close()

    def open(self, name: str, observer: Observer) -> Repository:
        """NoRepositoryError only if the store is there, and this repository is not."""
        try:
            return self._open(name, observer)
        except NoRepositoryError:
            try:
                self._open(_CHECK, observer).close()
            except NoRepositoryError:
                raise self._store_is_gone() from None
            raise

    def open_or_create(self, name: str, observer: Observer) -> Repository:
        try:
            return self.open(name, observer)
        except NoRepositoryError:
            return self._create(name, observer)

    def _open(self, name: str, observer: Observer) -> Repository:
        location = self._location(name)
        with self._turn:
            return Repository.open(location, self._secret, retry=self._retry, observer=observer)

    def _create(self, name: str, observer: Observer) -> Repository:
        location = self._location(name)
        with self._creating, self._turn, contextlib.suppress(RepositoryExistsError):
            made = Repository.create(location, self._secret, retry=self._retry, observer=observer)
            LOG.info("created the repository %s", location)
            return made
        return self._open(name, observer)

    def _secret(self) -> Secret:
        settings = self._settings
        if settings.password:
            return Password(settings.password)
        if not os.path.lexists(settings.key_file):
            raise BlockhaulError(
                f"there is no key file {settings.key_file}; copy it from another backup host, "
                "or correct [blockhaul] key_file"
            )
        return KeyFile(settings.key_file)

    def _location(self, name: str) -> str:
        return f"{self._settings.location.rstrip('/')}/{name}"

    def _store_is_gone(self) -> BlockhaulError:
        return BlockhaulError(
            f"there is no repository at {self._location(_CHECK)}; mount the share, or correct "
            "[blockhaul] location. To start anew there, run `blockhaul init` on that path"
        )
