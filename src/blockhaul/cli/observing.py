"""--metrics-listen, --metrics-file and --trace, around a whole command."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable, Iterator

from blockhaul.api import UsageError
from blockhaul.cli.output import say, warn
from blockhaul.cli.statuses import DONE, FAILED


def observed(arguments: Namespace, command: Callable[[Namespace], int]) -> int:
    """Run it with `arguments.meters` set, which `connect` gives to the repository's jobs."""
    listen, path, trace = arguments.metrics_listen, arguments.metrics_file, arguments.trace
    if (listen, path, trace) == (None, None, None) or getattr(arguments, "meters", None):
        return command(arguments)
    from blockhaul.api.observing import Metrics, Trace
    from blockhaul.runtime.addresses import parse_host_and_port

    if path and trace and os.path.realpath(path) == os.path.realpath(trace):
        raise UsageError("--metrics-file and --trace name the same file; give each its own")
    metrics, event = Metrics(), "failure"
    arguments.meters = [] if listen is None and path is None else [metrics]
    # A dry run must not pass for the real one.
    name = arguments.command + " --dry-run" * bool(getattr(arguments, "dry_run", False))
    profile = getattr(arguments, "profile", None) or ""
    with contextlib.ExitStack() as stack:
        metrics.command(name, profile, "start")
        if path is not None:
            stack.enter_context(metrics.textfile(path, warn=warn))
        try:
            if listen is not None:
                address = parse_host_and_port(listen, "--metrics-listen")
                port = stack.enter_context(metrics.serve(address[1], address[0]))
                if address[1] == 0:
                    say(f"serving metrics on port {port} of {address[0]}")
            if trace is not None:
                arguments.meters.append(stack.enter_context(Trace(trace, warn=warn)))
            status = command(arguments)
            event = "success" if status == DONE else event
            return status
        finally:
            if event == "failure" and (backup := _backup_name(arguments)):
                metrics.failed_early(backup)
            metrics.command(name, profile, event)


@contextlib.contextmanager
def recording_failure(arguments: Namespace) -> Iterator[None]:
    """For what comes before `observed`. It starts no thread unless that fails."""
    try:
        yield
    except BaseException:
        only_the_file = Namespace(**vars(arguments) | {"metrics_listen": None, "trace": None})
        try:
            observed(only_the_file, lambda _: FAILED)
        except UsageError as error:  # it must not hide the first
            warn(str(error))
        raise


def _backup_name(arguments: Namespace) -> str | None:
    """The default name is known once the sources are, which `connect` notes."""
    backs_up = arguments.command == "backup" or (
        arguments.command == "run" and not arguments.dry_run
    )
    if not backs_up or getattr(arguments, "each", None):  # `run` has these once its profile is read
        return None
    return getattr(arguments, "name", None) or getattr(arguments, "default_name", None)
