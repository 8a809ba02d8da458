"""Blocking work beside a service's event loop. The workers of a job are a `Pool`."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Value = TypeVar("_Value")


def in_thread(work: Callable[[], _Value]) -> asyncio.Future[_Value]:
    """Unlike an executor's, a thread that hangs keeps neither others nor the process waiting."""
    future: Future[_Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="blockhaul-aside", daemon=True).start()
    return asyncio.wrap_future(future)
