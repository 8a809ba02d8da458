"""How many jobs run on one budget. Its memory is cut into that many parts, so others wait."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

_LOOK_UP_EVERY = 0.1


class Seats:
    """Those who wait go in the order that they came."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()  # those who run come first

    def __len__(self) -> int:
        """Those who run or wait."""
        return len(self._line)

    @contextlib.contextmanager
    def one_of(
        self, count: int, before_waiting: Callable[[], None], check: Callable[[], None]
    ) -> Iterator[None]:
        """`check` may end the wait by raising."""
        with self._changed:
            self._line.append(ticket := object())
            must_wait = len(self._line) > count
        try:
            if must_wait:
                before_waiting()
                with self._changed:
                    while self._line.index(ticket) >= count:
                        check()
                        self._changed.wait(_LOOK_UP_EVERY)
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._changed.notify_all()
