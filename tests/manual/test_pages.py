"""What can be checked of the manual with no server: its commands parse, and its index is whole."""

import re
import shlex
from collections import Counter
from itertools import groupby, takewhile

import pytest

from blockhaul import UsageError
from blockhaul.cinder import command as cinder
from blockhaul.cli.arguments import parse
from tests.manual.pages import DOCS, GUIDES, PAGES, ROOT, blocks, prose
from tests.manual.reader import following

PARSERS = {"blockhaul": parse, "blockhaul-cinder": cinder.parser().parse_intermixed_args}
# A sentence may name a command without all that it needs, or with a placeholder.
INCOMPLETE = r"are required|expected one argument|give a SOURCE|give either|give a command|'[A-Z]+'"


def commands_in(script):
    """The words of each command that runs blockhaul, also behind `sudo -u USER` or a path."""
    script = re.sub(r"(?ms)<<'?(\w+)'?$.*?^\1$", "", script).replace("\\\n", " ")
    for line in script.splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in groupby(lexer, lambda word: word in ("|", "||", "&", "&&", ";", "(", ")")):
            words = list(takewhile(lambda word: word not in ("<", ">", ">>", ">&"), group))
            program, *arguments = words[3 * (words[:1] == ["sudo"]) :] or [""]
            if (program := program.rpartition("/")[2]) in PARSERS:
                yield program, arguments


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses(page):
    def faults(script):
        for program, arguments in commands_in(script):
            try:
                PARSERS[program](arguments)
            except SystemExit as end:  # 0 after --help
                yield from [f"{program} refuses {arguments}"] * bool(end.code)
            except UsageError as error:
                yield f"{shlex.join([program, *arguments])}: {error}"

    found = [f for each in blocks(page) if each.language == "sh" for f in faults(each.text)]
    mentions = re.findall(r"`(blockhaul(?:-cinder)? [a-z-][^`\n]*)`", prose(page))
    found += [f for each in mentions for f in faults(each) if not re.search(INCOMPLETE, f)]
    assert found == []


def test_commands_are_found_wherever_a_script_has_them():
    script = (
        "a && .venv/bin/blockhaul ls 'x y' \\\n  -l > out # blockhaul no\n"
        "cat <<'EOF'\nblockhaul isn't run\nEOF\n"
        "id=$(blockhaul stats | jq .) ; sudo -u cinder blockhaul-cinder migrate &\n"
    )
    assert list(commands_in(script)) == [
        ("blockhaul", ["ls", "x y", "-l"]),
        ("blockhaul", ["stats"]),
        ("blockhaul-cinder", ["migrate"]),
    ]


def test_only_these_blocks_of_the_guides_are_not_run():
    excused = Counter(page.stem for page in GUIDES for each in blocks(page) if each.excuse)
    assert excused == {"cinder": 1, "ebs": 2, "instant-recovery": 1, "kubernetes": 1, "rdma": 1}


def test_a_test_follows_each_guide_and_would_see_each_command_fail():
    paths = [*ROOT.glob("tests/manual/test_*.py"), *ROOT.glob("tests/**/test_the_guide.py")]
    followed = re.findall(r'following\(\s*"(.*?)"', "".join(path.read_text() for path in paths))
    assert {DOCS / each for each in followed} == set(GUIDES)
    # Bash tells of no failure before `&&` or `||`.
    assert not [
        each for page in GUIDES for each in blocks(page) if re.search(r"&&|\|\|", each.text)
    ]


def test_the_index_leads_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", (DOCS / "README.md").read_text())
    assert set(DOCS.rglob("*.md")) - {DOCS / each for each in linked} == {DOCS / "README.md"}


def test_the_page_of_limits_leads_to_those_of_every_part():
    limits = (DOCS / "limits.md").read_text()
    having = [
        page.name for page in DOCS.glob("*.md") if re.search(r"(?m)^##+ Limits$", prose(page))
    ]
    assert having
    assert [name for name in having if f"({name}#limits)" not in limits] == []


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("false | cat\ntrue", "exited 1"),
        ("x=$(exit 3)\ntrue # exits 4", "exited 3"),
        ("true # exits 4", "no command exited 4"),
        ("true", "not run: .*Make a repository"),
    ],
)
def test_the_reader_notices_a_failure_and_a_block_that_was_not_run(tmp_path, script, complaint):
    with (
        pytest.raises(AssertionError, match=complaint),
        following("quick-start.md", tmp_path) as reader,
    ):
        reader.type(script)
