"""Cinder's REST API, as one project's administrator."""

import contextlib
import http.client
import json
import time

_BUSY = {"creating", "deleting", "restoring", "restoring-backup", "backing-up", "extending"}


class RefusedError(Exception):
    pass


def wait_for(what, condition, seconds=120, pause=lambda: 0.1):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause())
    return value


class Api:
    def __init__(self, port, project, patience=120):
        self.project = project
        self._port = port
        self._patience = patience

    def call(self, method, path, body=None):
        """None if there is no such thing."""
        headers = {
            "X-Auth-Token": f"admin:{self.project}",
            "OpenStack-API-Version": "volume 3.67",
            "Content-Type": "application/json",
        }
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        with contextlib.closing(connection):
            connection.request(method, f"/v3/{path}", body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read()
        if response.status == 404 and method == "GET":
            return None
        if response.status >= 400:
            raise RefusedError(f"{method} {path}: {response.status} {text.decode()}")
        return json.loads(text) if text else {}

    def show(self, kind, item):
        found = self.call("GET", f"{kind}s/{item}")
        return found and found[kind]

    def settled(self, kind, item, pause=lambda: 0.2):
        """The thing once no operation is under way, or None once it is gone."""

        def look():
            found = self.show(kind, item)
            return [found] if found is None or found["status"] not in _BUSY else None

        return wait_for(f"{kind} {item}", look, self._patience, pause)[0]

    def expect(self, kind, item, status="available"):
        found = self.settled(kind, item)
        if (found["status"] if found else "gone") != status:
            raise RefusedError(f"{kind} {item} is not {status}: {found}")
        return found

    def start(self, kind, **fields):
        return self.call("POST", f"{kind}s", {kind: fields})[kind]["id"]

    def create(self, kind, **fields):
        return self.expect(kind, self.start(kind, **fields))["id"]

    def act(self, kind, item, action, **fields):
        return self.call("POST", f"{kind}s/{item}/action", {action: fields})

    def delete(self, kind, item):
        self.call("DELETE", f"{kind}s/{item}")
        self.expect(kind, item, "gone")

    def volume(self, size=1, kind="rbd", **fields):
        return self.create("volume", size=size, volume_type=kind, **fields)

    def attach(self, volume):
        self.act("volume", volume, "os-attach", host_name="guest", mountpoint="/dev/vdb")
        self.expect("volume", volume, "in-use")

    def detach(self, volume):
        self.act("volume", volume, "os-detach")
        self.expect("volume", volume)

    def backup(self, volume, **fields):
        return self.create("backup", volume_id=volume, **fields)

    def start_restore(self, backup, volume=None):
        body = {"restore": {"volume_id": volume} if volume else {}}
        return self.call("POST", f"backups/{backup}/restore", body)["restore"]["volume_id"]

    def restore(self, backup, volume=None):
        volume = self.start_restore(backup, volume)
        self.expect("backup", backup)
        return self.expect("volume", volume)["id"]
