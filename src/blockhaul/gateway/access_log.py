"""One line of JSON for each request. A log that is slow or full loses lines, and no request."""

import contextlib
import json
import os
import time
from collections import deque
from datetime import UTC, datetime

from blockhaul.gateway.call import Call
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.runtime.watched import File

_MOST_PENDING = 20_000
_LONGEST_KEY = 256  # escaped, a line still reaches a pipe in one piece


class AccessLog:
    def __init__(self, path: File | None) -> None:
        """`-` is stdout."""
        self._path = path
        self._pending: deque[bytes] = deque()
        self.lines_lost = 0
        try:
            if path is not None:
                os.close(self._open())
        except OSError as error:
            raise UsageError(
                f"cannot write the access log {path_text(path or '')}: {error.strerror}; "
                "check the path"
            ) from None

    def note(self, call: Call) -> None:
        if self._path is None:
            return
        if len(self._pending) >= _MOST_PENDING:
            self.lines_lost += 1
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "peer": call.peer,
            "tenant": call.tenant,
            "method": call.method,
            "operation": call.operation,
            "key": call.key[:_LONGEST_KEY],
            "status": call.response.status,
            "code": call.code or "OK",
            "bytes_in": call.received,
            "bytes_out": call.sent,
            "transport": call.transport,
            "seconds": round(time.monotonic() - call.began, 4),
        }
        self._pending.append(json.dumps(line).encode() + b"\n")

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def flush(self) -> None:
        """It blocks. The file is opened each time, so it can be rotated with no signal."""
        lines = deque(self._pending.popleft() for _ in range(len(self._pending)))
        with contextlib.suppress(OSError), open(self._open(), "wb", buffering=0) as file:
            while lines:
                file.write(lines[0])
                lines.popleft()
        self.lines_lost += len(lines)

    def _open(self) -> int:
        if self._path == "-":
            return os.dup(1)
        return os.open(self._path or "", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
