"""Running a command's event loop until its work ends, or a signal says to stop."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_Value = TypeVar("_Value")


def run_until_stopped(work: Coroutine[Any, Any, _Value]) -> _Value | None:
    """None if it was stopped, once it has cleaned up. A second signal does not wait for that."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}

    async def main() -> _Value | None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop() -> None:
            task.cancel()
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)

        for number in _SIGNALS:
            loop.add_signal_handler(number, stop)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    try:
        return asyncio.run(main())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
