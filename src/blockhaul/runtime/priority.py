"""The lowest priority for a process's jobs, and the usual one for what must not starve."""

import os
from collections.abc import Callable
from typing import TypeVar

from blockhaul.runtime.pool import Threads

_Result = TypeVar("_Result")

# Each thread has its own priority, and only root can raise one again.
_usual_thread: Threads | None = None


def lower_priority() -> str | None:
    """For the main thread, and all that it starts from now on. Returns what went wrong."""
    import psutil  # slow to import

    global _usual_thread
    _usual_thread = _usual_thread or Threads(1, "usual")
    _usual_thread.submit(int).result()  # starts it
    try:
        os.setpriority(os.PRIO_PROCESS, 0, 19)
        psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except (OSError, psutil.Error) as error:
        return str(error)
    return None


def at_usual_priority(start: Callable[[], _Result]) -> _Result:
    """For a call that starts a program."""
    return _usual_thread.submit(start).result() if _usual_thread else start()
