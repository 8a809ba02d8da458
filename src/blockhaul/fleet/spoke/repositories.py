"""A repository of the spoke's file. Its secret is read for each job, and never leaves the spoke."""

import os
from dataclasses import dataclass, field

from blockhaul.api import (
    KeyFile,
    Observer,
    Repository,
    RetryPolicy,
    S3Access,
    Secret,
    password_from_command,
    password_from_file,
)
from blockhaul.fleet.protocol import Kind
from blockhaul.runtime.text import host_name, path_text


@dataclass(frozen=True)
class KnownRepository:
    location: str
    key_file: str | None
    password_file: str | None
    password_command: str | None = field(repr=False)
    s3: S3Access
    timeout: float
    retry: RetryPolicy | None
    rdma: str
    known_as: str | None
    allow: tuple[Kind, ...]
    least_grace: float
    keep_within: float

    def open(self, observer: Observer) -> Repository:
        def secret() -> Secret:
            if self.key_file:
                return KeyFile(self.key_file)
            if self.password_file:
                return password_from_file(self.password_file, warn=observer.warning)
            return password_from_command(self.password_command or "", warn=observer.warning)

        return Repository.open(
            self.location,
            secret,
            s3=self.s3,
            timeout=self.timeout,
            rdma=self.rdma,
            retry=self.retry,
            observer=observer,
        )

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.location)

    def address(self) -> str:
        """What the hub is told. It is the same on two spokes only for one repository."""
        if self.known_as:
            return self.known_as
        if self.is_local:
            return f"{host_name()}:{path_text(os.path.realpath(self.location))}"
        return self.s3.address_of(self.location)

    def local_paths(self) -> list[str]:
        """What a restore must not touch."""
        s3, folder = self.s3, self.location if self.is_local else None
        secrets = (self.key_file, self.password_file, s3.credentials_file, s3.config_file)
        return [each for each in (folder, s3.ca_bundle, *secrets) if each]
