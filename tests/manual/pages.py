"""The manual's pages, and their fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
GUIDES = [DOCS / "quick-start.md", *sorted(DOCS.glob("guides/*.md"))]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(DOCS.rglob("*.md"))]

_PART = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|^(?:<!-- not run: (?P<excuse>[^\n]+) -->\n)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    heading: str
    language: str
    text: str
    excuse: str | None  # why no test runs it, from a comment `<!-- not run: WHY -->` above it


def blocks(page):
    heading = ""
    for part in _PART.finditer(page.read_text()):
        heading = part["heading"] or heading
        if part["text"]:
            text = re.sub(f"(?m)^{part['indent']}", "", part["text"])
            yield Block(heading, part["language"], text, part["excuse"])


def prose(page):
    return _PART.sub(lambda part: part[0] if part["heading"] else "", page.read_text())
