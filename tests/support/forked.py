"""Runs Python in a process of its own, which need not import blockhaul again.

That takes many seconds in the emulated guest, so a server imports it once and forks.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "blockhaul.cli.main", "blockhaul.cli.commands.backup"])


def run_python(option, program, *arguments):
    """As `python -c PROGRAM ARGUMENT…` or `python -m PROGRAM ARGUMENT…`, with its output kept."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        orders = (option, program, arguments, dict(os.environ), streams)
        process = _CONTEXT.Process(target=_child, args=orders)
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *map(Path.read_text, streams)
        )


def _child(option, program, arguments, environment, streams):
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {})
