"""A mover that is told to stop ends, whatever its job does."""

import subprocess
import sys

import pytest

STUCK = """
import threading
from blockhaul.kubernetes.mover import run

def stuck_in_a_library(move, stopper):
    print(flush=True)
    threading.Event().wait()

run.Move, run.attempt, run._SECONDS_TO_STOP = object, stuck_in_a_library, 0.05
run.main()
"""


@pytest.mark.slow
def test_a_job_that_does_not_stop_is_ended_and_its_place_is_logged():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STUCK], text=True, **pipes) as mover:
        try:
            mover.stdout.readline()
            mover.terminate()
            log = mover.communicate(timeout=80)[1]
        finally:
            mover.kill()
    assert mover.returncode == 1
    assert "told to stop" in log
    assert "stuck_in_a_library" in log
