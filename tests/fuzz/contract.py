"""What every parser owes to any bytes: a result or our own error, in bounded memory and work."""

import contextlib
import signal
import tracemalloc

from blockhaul.runtime.errors import BlockhaulError

CPU_SECONDS = 20  # a thousand times what an input takes, and waiting for a core does not count


class EndlessError(BaseException):
    """No `except Exception` in a parser may swallow it."""


@contextlib.contextmanager
def watching(cpu_seconds=CPU_SECONDS):
    """Yields `accepts`, which tells whether a target took an input. It raises on any breach."""

    def give_up(number, frame):
        raise EndlessError(f"one input took more than {cpu_seconds} s of CPU")

    def accepts(target, data):
        tracemalloc.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
        try:
            target.run(data)
            refusal = None
        except BlockhaulError as error:
            refusal = str(error)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if peak > target.memory:
            raise MemoryError(f"{len(data)} bytes of input took {peak} bytes of memory")
        assert refusal != "", "the error has no message"
        return refusal is None

    before = signal.signal(signal.SIGVTALRM, give_up)
    try:
        yield accepts
    finally:
        signal.signal(signal.SIGVTALRM, before)
