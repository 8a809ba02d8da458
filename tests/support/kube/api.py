"""A small client of the API server for tests, which shares no code with blockhaul's."""

import contextlib
import json
import threading
import time
import traceback

import urllib3


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def wait_for(condition, what="a condition", seconds=200):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def dig(value, path, default=None):
    """dig(pod, "status.phase")"""
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            return default
        value = value[key]
    return value


class Api:
    """A `kind` is "Pod", or "blockhaul.io/Backup" where two groups have one of that name."""

    def __init__(self, server, ca_file, token):
        self.server, self.ca_file, self.token = server, ca_file, token
        self._pool = urllib3.PoolManager(maxsize=32, ca_certs=str(ca_file), retries=False)
        self._kinds = {}

    def open(self, method, path, body=None, content_type="application/json", **options):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        data = None if body is None else json.dumps(body)
        return self._pool.request(method, self.server + path, data, headers=headers, **options)

    def request(self, method, path, body=None, content_type="application/json"):
        response = self.open(method, path, body, content_type, timeout=60)
        if response.status >= 300:
            raise ApiError(response.status, response.data.decode())
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        return response.json() if is_json else response.data.decode()

    def path(self, kind, namespace=None, name=None):
        version, plural = self._resource(kind)
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))

    def create(self, kind, name, namespace=None, *, metadata=(), **fields):
        """create("ConfigMap", "settings", "default", data={...})"""
        body = {
            "apiVersion": self._resource(kind)[0],
            "kind": kind.rpartition("/")[2],
            "metadata": {"name": name, **dict(metadata)},
        }
        return self.request("POST", self.path(kind, namespace), body | fields)

    def get(self, kind, name, namespace=None):
        """None if there is none."""
        with _unless_missing():
            return self.request("GET", self.path(kind, namespace, name))

    def list(self, kind, namespace=None, labels=""):
        path = f"{self.path(kind, namespace)}?labelSelector={labels}"
        return self.request("GET", path)["items"]

    def patch(self, kind, name, namespace=None, **fields):
        """A merge patch. One of `status` alone goes to that subresource."""
        path = self.path(kind, namespace, name) + "/status" * (list(fields) == ["status"])
        return self.request("PATCH", path, fields, "application/merge-patch+json")

    def delete(self, kind, name, namespace=None, **options):
        with _unless_missing():
            options = {"propagationPolicy": "Background", **options}
            self.request("DELETE", self.path(kind, namespace, name), options)

    def token_of(self, account, namespace, **spec):
        path = self.path("ServiceAccount", namespace, account) + "/token"
        return self.request("POST", path, {"spec": spec})["status"]["token"]

    def close(self):
        self._pool.clear()

    def _resource(self, kind):
        if kind not in self._kinds:
            groups = self.request("GET", "/apis")["groups"]
            # Last wins, so that Event is the core group's.
            for version in [*(each["preferredVersion"]["groupVersion"] for each in groups), "v1"]:
                with contextlib.suppress(ApiError):  # an aggregated one may not be up yet
                    found = self.request("GET", f"/apis/{version}" if "/" in version else "/api/v1")
                    for each in found["resources"]:
                        if "/" not in each["name"]:
                            full = f"{version.partition('/')[0]}/{each['kind']}"
                            self._kinds[each["kind"]] = self._kinds[full] = version, each["name"]
        return self._kinds[kind]


@contextlib.contextmanager
def _unless_missing():
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise


class Controller:
    """Watches some kinds, and calls the handler of each for all its objects after any change."""

    def __init__(self, api, handlers):
        self.api = api
        self.errors = []
        """Faults of the stand-in itself."""
        self._handlers = handlers
        self._objects = {kind: {} for kind in handlers}
        self._changed, self._stopped = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._loop = threading.Thread(target=self._reconcile, daemon=True)

    def __enter__(self):
        for kind in self._handlers:
            threading.Thread(target=self._watch, args=[kind], daemon=True).start()
        self._loop.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._loop.join()

    def seen(self, kind, name, namespace=None):
        return self._objects[kind].get((namespace, name))

    def all_seen(self, kind):
        return list(self._objects[kind].values())

    def note(self, kind, found):
        """Remember the result of a write, since the watch lags behind."""
        metadata = found["metadata"]
        key = metadata.get("namespace"), metadata["name"]
        with self._lock:
            known = dig(self._objects[kind].get(key), "metadata.resourceVersion", 0)
            if int(metadata["resourceVersion"]) >= int(known):
                self._objects[kind][key] = found
        self._changed.set()
        return found

    def update(self, kind, found, **fields):
        name, namespace = found["metadata"]["name"], found["metadata"].get("namespace")
        return self.note(kind, self.api.patch(kind, name, namespace, **fields))

    def _watch(self, kind):
        while not self._stopped.is_set():
            with contextlib.suppress(urllib3.exceptions.HTTPError, OSError):
                # With no version, the API server first waits for its cache to reach etcd's newest.
                # An etcd before 3.4.31 never tells it so, and the watch then fails without end.
                path = f"{self.api.path(kind)}?watch=true&resourceVersion=0"
                for line in self.api.open("GET", path, preload_content=False):
                    event = json.loads(line)
                    if event.get("type") == "DELETED":
                        self._forget(kind, event["object"])
                    elif event.get("type") in ("ADDED", "MODIFIED"):
                        self.note(kind, event["object"])
            time.sleep(0.2)

    def _forget(self, kind, found):
        key = found["metadata"].get("namespace"), found["metadata"]["name"]
        with self._lock:
            if dig(self._objects[kind].get(key), "metadata.uid") == found["metadata"]["uid"]:
                del self._objects[kind][key]
        self._changed.set()

    def _reconcile(self):
        while not self._stopped.wait(0.03):
            self._changed.wait(0.2)
            self._changed.clear()
            for kind, handler in self._handlers.items():
                for found in self.all_seen(kind):
                    if not self._stopped.is_set():
                        self._handle(kind, handler, found)

    def _handle(self, kind, handler, found):
        try:
            handler(found)
        except Exception as error:
            if not isinstance(error, ApiError) or error.status not in (404, 409):
                self.errors[:] = [*self.errors[:9], traceback.format_exc()]
                return
            metadata = found["metadata"]
            if self.api.get(kind, metadata["name"], metadata.get("namespace")) is None:
                self._forget(kind, found)
