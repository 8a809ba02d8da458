import posixpath
import re

import pytest

from blockhaul.fleet.console import STATIC, console_file

SOURCES = {
    f"/console/{path.relative_to(STATIC)}": path.read_text()
    for path in STATIC.rglob("*")
    if path.is_file()
}


def test_every_file_is_served_and_is_reached_from_the_page():
    page = console_file("/").body.decode()
    waiting, reached = {f"/{path}" for path in re.findall(r'(?:href|src)="(.+?)"', page)}, set()
    while waiting:
        reached.add(path := waiting.pop())
        for imported in re.findall(r'from "(.+?)";', console_file(path).body.decode()):
            waiting |= {posixpath.normpath(f"{posixpath.dirname(path)}/{imported}")} - reached
    assert reached == SOURCES.keys() - {"/console/index.html"}


@pytest.mark.parametrize("path", ["/console/", "/console/../__init__.py", "/console/core", "/x"])
def test_nothing_else_is_served(path):
    assert console_file(path) is None


def test_the_policy_allows_only_the_hubs_own_files():
    policy = console_file("/").headers["Content-Security-Policy"]
    directives = dict(part.split(maxsplit=1) for part in policy.split("; "))
    assert directives.pop("require-trusted-types-for") == "'script'"
    assert directives["default-src"] == directives["frame-ancestors"] == "'none'"
    assert set(directives.values()) == {"'none'", "'self'"}


def test_no_file_parses_text_as_markup_or_names_another_host():
    sinks = (
        r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(|https?://(?!www\.w3\.org)"
    )
    assert [path for path, text in SOURCES.items() if re.search(sinks, text)] == []
