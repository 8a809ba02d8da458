"""A service's log. It reads as a command's messages do, and its supervisor adds the time."""

import contextlib
import logging
from collections.abc import Iterator

from blockhaul.runtime.text import printable


class _Lines(logging.Formatter):
    """Names come from users, so none may start a line of its own or steer a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + record.message

    def format(self, record: logging.LogRecord) -> str:
        text, message = super().format(record), self.formatMessage(record)
        traceback = text.removeprefix(message).splitlines()
        return "\n  ".join(map(printable, [message, *filter(None, traceback)]))


@contextlib.contextmanager
def logging_to_stderr(*, quiet: bool = False) -> Iterator[None]:
    """Every library's warnings, and unless `quiet`, blockhaul's own news."""
    handler, ours = logging.StreamHandler(), logging.getLogger("blockhaul")
    handler.setFormatter(_Lines())
    logging.root.addHandler(handler)
    ours.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        ours.setLevel(logging.NOTSET)
        logging.root.removeHandler(handler)
