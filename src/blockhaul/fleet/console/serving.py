"""Serving the console's files. They are read once, so a request's path never reaches the disk."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]

STATIC = Path(__file__).parent / "static"
_TEXT = "text/plain; charset=utf-8"
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
# With Trusted Types on and no policy allowed, the browser refuses every way to parse text as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "cache-control": "no-cache",  # or an upgraded hub would run the last version's modules
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes = b""


def console_app() -> Callable[[_Message, _Receive, _Send], Awaitable[None]]:
    """An ASGI application for `/` and `/console/…`. It holds no data, so it asks for no token."""
    files = {
        f"/console/{path.relative_to(STATIC)}": _file(path)
        for path in STATIC.rglob("*")
        if path.suffix in _TYPES
    }
    files["/"] = files.pop("/console/index.html")

    async def serve(scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            return
        status, own, body = _answer(files, scope)
        length = {} if status == 304 else {"content-length": str(len(body))}
        headers = [
            (name.encode(), text.encode()) for name, text in {**_HEADERS, **own, **length}.items()
        ]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send(
            {"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else body}
        )

    return serve


def _file(path: Path) -> _Answer:
    content = path.read_bytes()
    tag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
    return _Answer(200, {"content-type": _TYPES[path.suffix], "etag": tag}, content)


def _answer(files: Mapping[str, _Answer], scope: _Message) -> _Answer:
    if (file := files.get(scope["path"])) is None:
        return _Answer(
            404, {"content-type": _TEXT}, b"There is no such page. The console is at /\n"
        )
    if scope["method"] not in ("GET", "HEAD"):
        return _Answer(405, {"content-type": _TEXT, "allow": "GET, HEAD"}, b"Use GET\n")
    if file.headers["etag"].encode() in dict(scope["headers"]).get(b"if-none-match", b""):
        return _Answer(304, file.headers)
    return file
