"""Requests as bytes, for what no well-behaved client would send."""

import contextlib
import hashlib
import http.client
import socket
import ssl
from urllib.parse import urlsplit

from tests.support.gateway import Reply


def connect(gateway, tls=True):
    url = urlsplit(gateway.endpoint)
    client = socket.create_connection((url.hostname, url.port), timeout=60)
    if tls and gateway.ca_bundle:
        context = ssl.create_default_context(cafile=gateway.ca_bundle)
        return context.wrap_socket(client, server_hostname=url.hostname)
    return client


def begin(gateway, method, target, headers, tenant="alice"):
    """A connection on which a signed request has been sent up to its body."""
    lines = [f"{k}: {v}\r\n" for k, v in gateway.sign(method, target, headers, tenant).items()]
    client = connect(gateway)
    client.sendall(f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode())
    return client


def begin_put(gateway, key, size, tenant="alice"):
    """Returns once the gateway has admitted it, and so holds a buffer for it."""
    headers = {"content-length": str(size), "expect": "100-continue"}
    client = begin(gateway, "PUT", f"/backups/{key}", headers, tenant)
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    return client


def reply_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def bytes_until_closed(client):
    count = 0
    with contextlib.suppress(ConnectionError):
        while data := client.recv(1 << 20):
            count += len(data)
    return count


def chunked(chunks, trailer=(), signed=None):
    """An aws-chunked body."""
    body, previous = b"", signed and signed.signature
    for chunk in [*chunks, b""]:
        head = f"{len(chunk):x}"
        if signed:
            previous = signed.of_chunk(previous, hashlib.sha256(chunk).hexdigest())
            head += f";chunk-signature={previous}"
        body += f"{head}\r\n".encode() + chunk + b"\r\n" * bool(chunk)
    lines = [f"{name}:{value}" for name, value in dict(trailer).items()]
    if signed and lines:
        digest = hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()
        lines.append(f"x-amz-trailer-signature:{signed.of_trailer(previous, digest)}")
    return body + "".join(f"{line}\r\n" for line in [*lines, ""]).encode()
