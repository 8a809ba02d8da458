"""botocore clients from the standard AWS settings, and requests that are retried until a deadline.

botocore's own retries are off: they cannot be cancelled, and do not cover a reply's body.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any
from xml.etree.ElementTree import ParseError

from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader
from botocore.parsers import ResponseParser, ResponseParserError, ResponseParserFactory
from botocore.session import Session

from blockhaul.runtime.backoff import (
    FAULT_PATIENCE,
    FIRST_CONTACT_PATIENCE,
    FIRST_PAUSE,
    LONGEST_PAUSE,
    THROTTLING_PATIENCE,
    pauses,
)
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import CancelledError, UsageError, VolumeError
from blockhaul.volumes.ebs.refusals import (
    PassingError,
    RefusedError,
    ThrottledError,
    UnreachableError,
    settings_error,
    translate,
)

BLOCK = 512 * KIB
IN_FLIGHT = 64

QUIET = 5.0  # seconds; a fault that passes sooner is not worth a warning

# botocore raises the built-in ones on a reply whose values are of the wrong kind.
_UNREADABLE = (
    ResponseParserError,
    ParseError,
    AttributeError,
    OverflowError,
    RecursionError,
    TypeError,
)

Reply = dict[str, Any]

_loader = functools.cache(create_loader)  # EC2's model is large, so --each parses it once


def having(items: str, *fields: str) -> Callable[[Reply], None]:
    """A `finish` by which a list is asked for again if an item lacks one of these fields."""

    def check(reply: Reply) -> None:
        for item in reply.get(items, ()):
            if lacking := [field for field in fields if item.get(field) is None]:
                raise PassingError(f"one of the {items} in a reply has no {lacking[0]}")

    return check


class _Parsers(ResponseParserFactory):
    """botocore raises the same errors for a bad number or date in a reply as for bad settings."""

    def create_parser(self, protocol_name: str) -> Any:
        return _Parser(super().create_parser(protocol_name))


class _Parser:
    def __init__(self, inner: ResponseParser) -> None:
        self._inner = inner

    def parse(self, response: Any, shape: Any) -> Any:
        try:
            return self._inner.parse(response, shape)
        except (ValueError, RuntimeError) as error:
            raise ResponseParserError from error


class Aws:
    """One account and region. Safe to call from many threads."""

    def __init__(self) -> None:
        self._session = session = Session()
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.reached: set[str] = set()
        try:
            if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION
                session.set_config_variable("region", region)
            self.region: str = session.get_config_variable("region")
            loader = _loader(session.get_config_variable("data_path"))
        except BotoCoreError as error:
            raise settings_error(error) from None
        if not self.region:
            raise UsageError("EBS snapshots belong to a region, and none is set; set AWS_REGION")
        session.register_component("data_loader", loader)
        session.register_component("response_parser_factory", _Parsers())

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                config = Config(
                    connect_timeout=10,
                    read_timeout=30,
                    max_pool_connections=2 * IN_FLIGHT,
                    retries={"mode": "standard", "total_max_attempts": 1},
                )
                self._clients[service] = self._session.create_client(service, config=config)
            return self._clients[service]

    def disconnect(self) -> None:
        with self._lock:
            for client in self._clients.values():
                client.close()


class Caller:
    """The requests of one job. Once it is closed, none is sent or repeated."""

    def __init__(
        self,
        aws: Aws,
        sleep: Callable[[float], None] = time.sleep,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._aws = aws
        self._closed = False
        self.region = aws.region
        self.sleep = sleep
        self.warn = warn

    def close(self) -> None:
        self._closed = True
        self._aws.disconnect()

    def call(
        self,
        action: str,
        subject: str,
        *,
        finish: Callable[[Reply], None] | None = None,
        patience: Callable[[RefusedError], float] = lambda error: 0,
        **parameters: object,
    ) -> Reply:
        """`finish` is a part of each attempt. `patience` is for how long a refusal may pass."""
        service = action.partition(":")[0]
        since, pause, in_doubt = None, pauses(FIRST_PAUSE, LONGEST_PAUSE), False
        self.sleep(0)
        while not self._closed:
            try:
                reply = self._attempt(action, subject, parameters, finish)
            except (PassingError, RefusedError) as error:
                since = since or time.monotonic()
                waited = time.monotonic() - since
                if isinstance(error, RefusedError):
                    error.was_repeated = in_doubt
                    if waited >= patience(error):
                        raise
                else:
                    self._bear(error, service, subject, waited)
                    in_doubt |= not isinstance(error, ThrottledError)
            else:
                self._aws.reached.add(service)
                return reply
            self.sleep(next(pause))
        raise CancelledError("the job was stopped")

    def _attempt(
        self,
        action: str,
        subject: str,
        parameters: dict[str, object],
        finish: Callable[[Reply], None] | None,
    ) -> Reply:
        service, _, operation = action.partition(":")
        try:
            reply: Reply = getattr(self._aws.client(service), xform_name(operation))(**parameters)
            if finish:
                finish(reply)
        except _UNREADABLE:
            raise PassingError(f"the reply to {action} cannot be read") from None
        # botocore has ValueError for a bad URL, and RuntimeError for credentials that expired.
        except (BotoCoreError, ClientError, ValueError, RuntimeError, OSError) as error:
            raise translate(error, action, subject, self.region) from None
        return reply

    def _bear(self, error: PassingError, service: str, subject: str, waited: float) -> None:
        patience, step = FAULT_PATIENCE, "check the network, the region and the endpoint"
        if isinstance(error, ThrottledError):
            patience, step = THROTTLING_PATIENCE, "run fewer jobs at once, or raise the EBS quotas"
        elif isinstance(error, UnreachableError) and service not in self._aws.reached:
            patience = FIRST_CONTACT_PATIENCE
        if waited >= patience:
            raise VolumeError(f"{error}; gave up on {subject} after {waited:.0f} s, so {step}")
        if waited >= QUIET:
            self.warn(f"{error}; retrying for up to {patience:.0f} s")
