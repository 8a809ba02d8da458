"""Whether reading waits for a disk or a network. To a clock, the GIL would look the same."""

import contextlib
import functools
import os
import re
import resource
from pathlib import Path

_REMOTE = rb"nfs4?|cifs|smb3|ceph|fuse\S*|9p|virtiofs|lustre|gpfs|beegfs|afs"


def blocks_read() -> int:
    """From disks, by this thread."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


@functools.lru_cache(256)
def is_remote(device: int) -> bool:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_bytes()
        return bool(re.search(rb"(?m)^\d+ \d+ %b .* - (?:%b) " % (number, _REMOTE), mounts))
    return False
