"""A server as a child on loopback, which can be killed and started again on the same port."""

import contextlib
import http.client
import random
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.soak.run import SoakError, wait_for

# Below those that the kernel hands out, so that nobody gets a port while its server is dead.
_PORTS = random.sample(range(20_000, 32_000), 1000)


def spare_port() -> int:
    while True:
        port = _PORTS.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def page(port: int, path: str) -> str | None:
    """None unless the answer is 200."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.read().decode() if reply.status == 200 else None
    return None


class Service:
    def __init__(
        self,
        folder: Path,
        command: Sequence[object],
        environment: dict[str, str],
        is_ready: Callable[[], object],
    ) -> None:
        self.name, self.folder, self.log = folder.name, folder, folder / "log"
        self.command, self._environment, self._is_ready = command, environment, is_ready
        self.process: subprocess.Popen | None = None
        self._should_live = self._is_closed = False
        folder.mkdir(exist_ok=True)

    def start(self, *, may_lack_its_store: bool = False) -> None:
        """A command gives up if its store is down when it starts. It is then started again."""

        def came_up() -> object:
            if self.process and self.process.poll() is not None:
                if not may_lack_its_store:
                    raise SoakError(f"{self.name} did not start; see {self.log}")
                self.process = None
                time.sleep(2)
            if self.process is None and not self._is_closed:
                with self.log.open("ab") as log:
                    self.process = subprocess.Popen(
                        list(map(str, self.command)),
                        cwd=self.folder,
                        env=self._environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                    )
            return self._is_ready()

        wait_for(f"{self.name} to start; see {self.log}", came_up)
        self._should_live = True

    def kill(self) -> None:
        self._should_live = False
        if process := self.process:
            process.kill()
            process.wait()
            self.process = None

    def close(self) -> None:
        self._is_closed = True
        self.kill()

    def has_died(self) -> bool:
        """By itself."""
        process = self.process
        ended = process is not None and process.poll() is not None
        return ended and self._should_live and process is self.process
