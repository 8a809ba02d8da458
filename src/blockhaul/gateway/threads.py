"""Where blocking work runs. A store that hangs takes every thread that requests have."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

REQUEST_THREADS = 64  # they wait for disks, the store and RDMA


def for_requests() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUEST_THREADS, "blockhaul-gateway")


async def aside(work: Callable[[], _Result]) -> _Result:
    """In a thread of its own: for revoking keys, the log and metrics, which must go on."""
    thread = ThreadPoolExecutor(1, "blockhaul-chore")
    try:
        return await asyncio.wrap_future(thread.submit(work))
    finally:
        thread.shutdown(wait=False)
