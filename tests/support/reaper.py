"""Runs a command, and reaps the daemons that it starts: reaper.py COMMAND…

A container's first process may take seconds to reap an orphan, and libvirt waits for that whenever
it ends a QEMU.
"""

import ctypes
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36

ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
command = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
signal.signal(signal.SIGTERM, lambda number, _: os.kill(command, number))
while os.wait()[0] != command:
    pass
