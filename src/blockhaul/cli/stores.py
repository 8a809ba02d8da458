"""Where the flags say that a repository is, and how to reach it."""

import os
from argparse import Namespace
from typing import Any

from blockhaul.api import Rdma, RetryPolicy, UsageError

_LONGEST_TIMEOUT = 86400


def named_repository(arguments: Namespace) -> str | None:
    location: str | None = arguments.repository
    return os.environ.get("BLOCKHAUL_REPOSITORY") if location is None else location


def is_s3(location: str | None) -> bool:
    return (location or "").lower().startswith("s3://")


def patience(arguments: Namespace) -> dict[str, Any]:
    """Keyword arguments for how long to wait for a store."""
    settings: dict[str, Any] = {}
    if arguments.timeout is not None:
        if not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
            raise UsageError("--timeout must be more than 0 and at most a day")
        settings["timeout"] = arguments.timeout
    if arguments.retry_for is not None:
        settings["retry"] = RetryPolicy(faults=arguments.retry_for, throttling=arguments.retry_for)
    return settings


def store_settings(arguments: Namespace, location: str | None) -> dict[str, Any]:
    """Keyword arguments for opening one of the command's repositories."""
    settings = patience(arguments)
    # RDMA is meant for those on S3. If there is none, a directory gets to refuse `require`.
    locations = named_repository(arguments), getattr(arguments, "other", None)
    if is_s3(location) or not any(map(is_s3, locations)):
        settings["rdma"] = Rdma(
            arguments.rdma or "auto",
            transport=arguments.rdma_transport,
            address=arguments.rdma_address,
        )
    return settings
