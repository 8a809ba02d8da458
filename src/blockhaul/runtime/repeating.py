"""A chore that runs now and then, on a thread of its own, for as long as a context lasts."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def repeating(
    name: str,
    chore: Callable[[], object],
    pause: Callable[[], float],
    patience: float | None = None,
) -> Iterator[None]:
    """`pause` gives the seconds before each turn. `chore` must not raise.

    Leaving waits for a turn that is under way, but no longer than `patience`.
    """

    def run() -> None:
        while not ended.wait(pause()):
            chore()

    ended = threading.Event()
    thread = threading.Thread(target=run, name=f"blockhaul-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(patience)
