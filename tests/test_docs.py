"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.manual.pages import DOCS, PAGES, ROOT, prose

SOURCES = (".py", ".yaml", ".yml", ".toml", ".service")
EXAMPLES = [
    example
    for page in ("docs/api.md", "CONTRIBUTING.md")
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
@pytest.mark.slow
def test_an_example_of_the_api_runs(example, tmp_path):
    (tmp_path / "disk.img").write_bytes(b"content " * 100_000)
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_within_the_project_lead_somewhere(page):
    def leads_somewhere(path, _, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link.partition("#"))] == []


def test_the_manual_names_only_options_that_exist():
    """cli.md is held to the parser by tests/compatibility."""
    ours = set(re.findall(r"--[a-z-]+", (DOCS / "cli.md").read_text()))
    of_others = {"--set-string", "--container", "--incremental", "--force", "--image-feature"}
    of_others |= {"--preallocation", "--nbd-server", "--checkpoints-metadata"}
    pages = [page for page in DOCS.rglob("*.md") if page.name != "performance.md"]
    named = {name for page in pages for name in re.findall(r"`(--[a-z-]+)", prose(page))}
    assert named - ours <= of_others


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("src", "deploy", "benchmarks")]
    files = [path for each in folders for path in each.rglob("*") if path.suffix in SOURCES]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
