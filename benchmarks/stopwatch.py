"""stopwatch.py FLUSH COMMAND...: run a command and add a line of what it cost to its stdout.

A child's peak memory starts at its parent's, so the parent has to be this small process and not
the harness. FLUSH is a file to fsync, "all" to sync, or "none". Its time is reported apart.
"""

import os
import sys
import time


def main(flush: str, *command: str) -> int:
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    end, own_cpu = time.perf_counter(), time.process_time()
    if status:
        print("exit status", os.waitstatus_to_exitcode(status), file=sys.stderr)
        return 1
    if flush == "all":
        os.sync()
    elif flush != "none":
        os.fsync(os.open(flush, os.O_RDONLY))
    cpu = usage.ru_utime + usage.ru_stime + time.process_time() - own_cpu
    print(f"\n{end - start} {time.perf_counter() - end} {cpu} {usage.ru_maxrss * 1024}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
