"""The web console: static files that call the admin API. They hold no data, so need no token.

They are read once, so a request's path never reaches the disk.
"""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

STATIC = Path(__file__).parent / "static"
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
    "Cache-Control": "no-cache",  # or an upgraded hub would run the last version's modules
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class ConsoleFile:
    body: bytes
    headers: dict[str, str]


def console_file(path: str) -> ConsoleFile | None:
    """What to answer for `/` or `/console/…`."""
    return _files().get(path)


@functools.cache
def _files() -> dict[str, ConsoleFile]:
    paths = (path for path in STATIC.rglob("*") if path.suffix in _TYPES)
    files = {f"/console/{path.relative_to(STATIC)}": _read(path) for path in paths}
    files["/"] = files.pop("/console/index.html")
    return files


def _read(path: Path) -> ConsoleFile:
    body = path.read_bytes()
    tag = f'"{hashlib.sha256(body).hexdigest()[:20]}"'
    return ConsoleFile(body, _HEADERS | {"Content-Type": _TYPES[path.suffix], "ETag": tag})
