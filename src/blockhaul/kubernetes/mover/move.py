"""A mover's Move at the API server: reading its order, and writing its report."""

import contextlib
import http.client
import os
import re
import ssl
import time
from itertools import islice
from pathlib import Path

import msgspec

from blockhaul.api import BlockhaulError, UsageError
from blockhaul.kubernetes.orders import GROUP, MOVE_VARIABLE, VERSION, Order, Report
from blockhaul.runtime.backoff import pauses

ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_RETRIES = 9  # over a minute, to outlast the restart of an API server
_TIMEOUT = 20
# A new RoleBinding takes a moment to count, and a token may be renewed just then.
_PASSING = (401, 403, 409, 429)
_NAME = r"[a-z0-9][a-z0-9.-]*"


class ApiServerError(BlockhaulError):
    """The API server refused a request, or could not be asked."""


class MoveGoneError(ApiServerError):
    """Nobody waits for this mover any more."""


class _Spec(msgspec.Struct):
    order: msgspec.Raw


class _Status(msgspec.Struct):
    result: object = None


class _Stored(msgspec.Struct):
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


class Move:
    def __init__(self) -> None:
        self.name = os.environ.get(MOVE_VARIABLE, "")
        named = re.fullmatch(f"({_NAME})/({_NAME})", self.name)
        try:
            if named is None:
                raise KeyError(MOVE_VARIABLE)
            self._host = os.environ["KUBERNETES_SERVICE_HOST"]
            self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
            self._tls = ssl.create_default_context(cafile=ACCOUNT_DIRECTORY / "ca.crt")
        except (KeyError, ValueError, OSError):
            raise UsageError(
                f"a mover needs {MOVE_VARIABLE}=NAMESPACE/NAME and a pod's service account; "
                "create a Backup or a Restore, and the operator starts one"
            ) from None
        self.namespace = named[1]
        self._path = f"/apis/{GROUP}/{VERSION}/namespaces/{named[1]}/moves/{named[2]}"

    def order(self) -> Order | None:
        """None if an earlier attempt has stored its result."""
        try:
            stored = msgspec.json.decode(self._insist("GET", self._path), type=_Stored)
            order = msgspec.json.decode(stored.spec.order, type=Order)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"the order cannot be understood ({error}); give the operator and its movers "
                "the same image"
            ) from error
        return None if stored.status.result else order

    def report(self, report: Report, *, insist: bool = True) -> None:
        send = self._insist if insist else self._send
        send("PATCH", f"{self._path}/status", msgspec.json.encode({"status": report}))

    def _insist(self, method: str, path: str, body: bytes | None = None) -> bytes:
        for pause in islice(pauses(0.4, 30), _RETRIES):
            with contextlib.suppress(_PassingError):
                return self._send(method, path, body)
            time.sleep(pause)
        return self._send(method, path, body)

    def _send(self, method: str, path: str, body: bytes | None) -> bytes:
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=_TIMEOUT, context=self._tls
        )
        try:
            with contextlib.closing(connection):
                token = (ACCOUNT_DIRECTORY / "token").read_text().strip()
                headers = {
                    "Authorization": f"Bearer {token}",
                    "Content-Type": "application/merge-patch+json",
                }
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise _PassingError(
                f"cannot reach the API server: {error}; check the namespace's NetworkPolicies"
            ) from error
        if response.status == 200:
            return answer
        if response.status == 404:
            raise MoveGoneError(f"the Move {self.name} has been deleted")
        is_passing = response.status in _PASSING or response.status >= 500
        raise (_PassingError if is_passing else ApiServerError)(
            f"the API server answered {response.status} to {method} of the Move {self.name}: "
            f"{answer.decode(errors='replace'):.400}"
        )


class _PassingError(ApiServerError):
    pass
