"""From the location that a user types to a store."""

import os
import re

from blockhaul.runtime.errors import UsageError
from blockhaul.stores.base import Store
from blockhaul.stores.directory import DirectoryStore
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.s3_access import S3Access

DEFAULT_TIMEOUT = 30.0


def open_store(
    location: str | os.PathLike[str],
    timeout: float = DEFAULT_TIMEOUT,
    rdma: Rdma | str = "auto",
    access: S3Access | None = None,
) -> Store:
    """`timeout` is how many seconds a connection may be silent."""
    text, rdma = os.fspath(location), Rdma(rdma) if isinstance(rdma, str) else rdma
    if not text.strip():
        raise UsageError("the repository location is empty; give a directory or s3://bucket/prefix")
    if text.lower().startswith("s3://"):
        if rdma.is_wanted:
            from blockhaul.stores.s3.rdma_store import RdmaStore

            return RdmaStore(text, rdma, timeout=timeout, access=access)
        from blockhaul.stores.s3.store import S3Store  # botocore is slow to import

        return S3Store(text, timeout=timeout, access=access)
    if scheme := re.match(r"(?i)s3:|[a-z][a-z0-9+.-]*://", text):
        raise UsageError(
            f"a repository location cannot start with {scheme[0]}; give a directory or "
            "s3://bucket/prefix, with the server's address in AWS_ENDPOINT_URL"
        )
    if text.partition("/")[0] == "~":  # or the backups would land in a directory of that name
        raise UsageError(
            f"the ~ in {text} was not expanded, as in quotes or after an =; write the path in full"
        )
    if rdma.mode == "require":
        raise UsageError(f"RDMA is for S3, and {text} is a directory; leave out --rdma require")
    return DirectoryStore(text)
