"""The completion script, as bash runs it."""

import shlex
import subprocess

import pytest

from blockhaul.cli.main import main


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ba", "backup"),
        ("key pa", "passwd"),
        ("backup --limit-u", "--limit-upload"),
        ("backup di", "disk.img"),
        ("restore --key-file di", "disk.img"),
        ("import ko", "kopia"),
        ("fleet jobs ca", "cancel"),
    ],
)
def test_bash_completes_commands_options_and_paths(tmp_path, capsys, line, offered):
    assert main(["completion", "bash"]) == 0
    (tmp_path / "script").write_text(capsys.readouterr().out)
    (tmp_path / "disk.img").touch()
    words = ["blockhaul", *line.split()]
    press_tab = (
        f". ./script; COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; "
        '_shtab_blockhaul; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash", "-c", press_tab], cwd=tmp_path, text=True).split() == [
        offered
    ]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_the_same_options(capsys, shell):
    assert main(["completion", shell]) == 0
    assert "limit-upload" in capsys.readouterr().out
