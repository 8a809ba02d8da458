import pytest

from blockhaul.cli.main import main
from tests.cli.harness import Outcome


@pytest.fixture
def fleet(tmp_path, monkeypatch, capsys):
    """Runs `blockhaul fleet …` in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        try:
            status = main(["fleet", *map(str, argv)])
        except SystemExit as end:
            status = end.code
        return Outcome(status, *capsys.readouterr())

    return run
