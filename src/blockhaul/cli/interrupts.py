"""SIGINT and SIGTERM become a KeyboardInterrupt, and end the process if cleaning up stalls."""

import contextlib
import os
import signal
import threading
import time

from blockhaul.cli.statuses import INTERRUPTED

_SECONDS_TO_CLEAN_UP = 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_NUDGE, _NUDGE_EVERY = signal.SIGURG, 0.1


def take_signals() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_SIGNALS, _NUDGE))  # a mask is inherited


def wake_for_signals() -> None:
    """Start a thread that wakes the main one, which alone runs Python's handlers.

    A signal that reaches another thread, or the main one just before it waits, would otherwise be
    handled only after that wait, which may take hours.
    """
    if signal.getsignal(signal.SIGTERM) is not _interrupt:  # the process is another program's
        return
    signalled, announcer = os.pipe()
    os.set_blocking(announcer, False)
    signal.signal(_NUDGE, lambda number, frame: None)
    signal.set_wakeup_fd(announcer, warn_on_full_buffer=False)
    main_thread = threading.get_ident()

    def nudge() -> None:
        for handler in (_interrupt, _end_now):  # of the first signal, then of the next or the alarm
            while os.read(signalled, 1)[0] == _NUDGE:
                pass
            time.sleep(_NUDGE_EVERY)
            while signal.getsignal(signal.SIGTERM) is handler:  # a nudge too can be missed
                signal.pthread_kill(main_thread, _NUDGE)
                time.sleep(_NUDGE_EVERY)

    threading.Thread(target=nudge, name="blockhaul-signals", daemon=True).start()


def _interrupt(number: int, frame: object) -> None:
    """Cleaning up may wait for a stalled request, and to end without it is just as safe."""
    for each in _SIGNALS:
        signal.signal(each, _end_now)
    signal.alarm(_SECONDS_TO_CLEAN_UP)
    raise KeyboardInterrupt


def _end_now(number: int, frame: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"error: interrupted; every earlier snapshot is whole\n")
    os._exit(INTERRUPTED)
