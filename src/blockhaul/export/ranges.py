"""Keeping requests for overlapping bytes apart, in the order in which they came."""

import threading


class RangeLock:
    """Readers share a range, and a writer has it alone. Nobody is overtaken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns: list[Turn] = []

    def shared(self, offset: int, length: int) -> "Turn":
        return Turn(self, offset, offset + length, is_shared=True)

    def alone(self, offset: int, length: int) -> "Turn":
        return Turn(self, offset, offset + length, is_shared=False)


class Turn:
    """A context, written out because every request passes through it."""

    __slots__ = ("_end", "_is_shared", "_over", "_owner", "_start")

    def __init__(self, owner: RangeLock, start: int, end: int, *, is_shared: bool) -> None:
        self._owner = owner
        self._start = start
        self._end = end
        self._is_shared = is_shared
        self._over = threading.Lock()

    def __enter__(self) -> None:
        self._over.acquire()
        with self._owner._lock:
            earlier = self._earlier()
            self._owner._turns.append(self)
        try:
            for over in earlier:
                with over:
                    pass
        except BaseException:
            self.__exit__()
            raise

    def enter_if_free(self) -> bool:
        """As `__enter__`, but it gives up where that would wait."""
        with self._owner._lock:
            if self._owner._turns and self._earlier():
                return False
            self._over.acquire()
            self._owner._turns.append(self)
        return True

    def _earlier(self) -> "list[threading.Lock]":
        start, end, is_shared = self._start, self._end, self._is_shared
        return [
            turn._over
            for turn in self._owner._turns
            if turn._start < end and start < turn._end and not (is_shared and turn._is_shared)
        ]

    def __exit__(self, *_: object) -> None:
        with self._owner._lock:
            self._owner._turns.remove(self)
        self._over.release()
