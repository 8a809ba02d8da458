"""Real peers that a test needs. Without one the test is skipped, but under CI it fails."""

import os
import shutil

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            unavailable(f"{program} is not on PATH")
