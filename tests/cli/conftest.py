import io
import sys
from pathlib import Path

import pytest

from blockhaul.cli.main import main
from tests.cli.harness import CONTENT, REPO, Outcome


@pytest.fixture
def bare(tmp_path, monkeypatch, capsys):
    """Runs a command, with no terminal, in a directory that holds the file `disk`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    Path("disk").write_bytes(CONTENT)

    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as end:
            status = end.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def cli(bare):
    """The same, on a new repository."""
    assert bare("init", *REPO).status == 0
    return lambda *argv: bare(*REPO, *argv)


@pytest.fixture
def saved(cli):
    """The JSON of a backup of `disk` under the name `db`."""
    return cli("backup", "disk", "--name", "db", "--json").json
