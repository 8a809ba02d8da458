"""A real hub for tests, as a child on loopback."""

import contextlib
import http.client
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

API = "/api/v1"


class Hub:
    """One replica. `token` is the first admin token, if this start made it."""

    def __init__(self, folder, *options, database=None, token=None, tls=None):
        self.folder, self.token, self.tls = Path(folder), token, tls
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log = self.folder / f"hub-{os.urandom(4).hex()}.log"
        where = ["--database", database] if database else ["--data", self.folder / "data"]
        self._options = [*where, *options]
        self.url, self.process = "http://127.0.0.1:0", None

    def launch(self):
        """On the same port as before."""
        listen = ["--listen", urlsplit(self.url).netloc]
        command = [sys.executable, "-m", "blockhaul", "hub", "--json", *listen, *self._options]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        return self

    def wait_until_ready(self):
        said = select.select([self.process.stdout], [], [], 120)[0]
        line = self.process.stdout.readline() if said else b""
        assert b'"url"' in line, f"the hub did not start:\n{self.log()}"
        started = json.loads(line)
        self.url, self.token = started["url"], started["token"] or self.token
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process.stdout.close()

    def log(self):
        return self._log.read_text()

    def request(self, method, path, body=None, *, token=None, headers=None):
        """Returns the status and the reply, decoded if it is JSON. `path` is from the root."""
        address = urlsplit(self.url).netloc
        if self.tls:
            connection = http.client.HTTPSConnection(address, timeout=80, context=self.tls)
        else:
            connection = http.client.HTTPConnection(address, timeout=80)
        token = self.token if token is None else token
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with contextlib.closing(connection):
            connection.request(method, path, content, headers)
            response = connection.getresponse()
            reply, kind = response.read(), response.getheader("Content-Type", "")
        return response.status, json.loads(reply) if "json" in kind else reply.decode()

    def call(self, method, path, body=None, *, token=None):
        """A request of the admin API that must succeed. `path` is as in `routes.py`."""
        status, reply = self.request(method, API + path.removeprefix(API), body, token=token)
        assert status in (200, 204), f"{status} {reply}\n{self.log()}"
        return reply

    def enrolment(self, **asked):
        return self.call("POST", "/enrolments", asked)["items"][0]["secret"]


@contextlib.contextmanager
def running_hub(folder, *options, **settings):
    """`options` are those of `blockhaul hub`. With `database=` a URL, it is on PostgreSQL."""
    hub = Hub(folder, *options, **settings)
    try:
        yield hub.start()
    finally:
        hub.kill()


def eventually(condition, seconds=60):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {seconds} s in vain")
        time.sleep(0.05)
    return value
