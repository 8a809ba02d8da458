"""The one worker pool. Work in flight is bounded, and no thread outlives its context."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor  # noqa: TID251
from itertools import islice
from types import TracebackType
from typing import ParamSpec, Self, TypeVar

from blockhaul.runtime import cpu_clock
from blockhaul.runtime.job import Job

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


class Threads:
    """For work whose failure concerns only whoever asked for it, as with a server's requests."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads, f"blockhaul-{name}", cpu_clock.clock.start)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(drop_waiting=error is not None)

    def close(self, *, drop_waiting: bool = False) -> None:
        """Return once none is at work. With `drop_waiting`, what has not begun never does."""
        self._executor.shutdown(cancel_futures=drop_waiting)

    def submit(
        self,
        work: Callable[_Arguments, _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        return self._executor.submit(work, *args, **kwargs)

    def map(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int | None = None
    ) -> Iterator[_Result]:
        """Results in the order of `items`, of which at most `ahead` are taken and not yielded."""
        ahead = ahead or 4 * self._threads
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(self.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run(self, work: Callable[[_Item], object], items: Iterable[_Item]) -> None:
        deque(self.map(work, items), maxlen=0)


class Pool(Threads):
    """The threads of one job. They keep to its CPU limit, and the first error stops all of it."""

    def __init__(self, job: Job, threads: int, name: str) -> None:
        super().__init__(threads, name)
        self._job = job

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A generator that is closed early has not failed.
        failed = error is not None and not isinstance(error, GeneratorExit)
        first = self._job.fail(error) if failed and error else None
        self.close()  # work that waits may hold a buffer, which it must give back
        if first is not None and first is not error:
            raise first

    def submit(
        self,
        work: Callable[_Arguments, _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        def guarded() -> _Result:
            try:
                result = work(*args, **kwargs)
                self._job.pace_cpu()
                return result
            except BaseException as error:
                self._job.fail(error)
                raise

        return self._executor.submit(guarded)

    def map(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int | None = None
    ) -> Iterator[_Result]:
        def checked(item: _Item) -> _Result:
            self._job.check()
            return work(item)

        return super().map(checked, items, ahead)


def side_by_side(
    job: Job, name: str, request: Callable[[_Item], _Result], items: Iterable[_Item]
) -> list[_Result]:
    """For work that waits for the store: as many at once as the job may fetch. In order."""
    with Pool(job, job.budget.fetchers, name) as pool:
        return list(pool.map(request, items))


def batched(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
