"""The completion scripts, in the real shells."""

import os
import re
import select
import subprocess
from pathlib import Path

import pytest

from blockhaul.cli.main import main
from tests.support.programs import require

# What is typed before Tab, and the word that it ends in after.
COMPLETED = {
    "ba": "backup",
    "key pa": "passwd",
    "backup --limit-u": "--limit-upload",
    "backup di": "disk.img",
    "backup other di": "disk.img",
    "restore db di": "disk.img",
    "restore --key-file di": "disk.img",
    "restore --thaw-tier bu": "bulk",
    "import ko": "kopia",
    "fleet jobs ca": "cancel",
    "fleet jobs list --state su": "succeeded",
    "-r repo --json sna": "snapshots",
}


@pytest.fixture
def install(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TERM", "vt100")
    Path("disk.img").touch()

    def write(shell, name):
        require(shell)
        assert main(["completion", shell]) == 0
        Path(name).write_text(capsys.readouterr().out)

    return write


def typed_with_tab(shell, setup):
    """On a terminal, where `blockhaul` is a function that prints its last word."""
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(["setsid", "--ctty", *shell], **streams)
    os.close(theirs)

    def enter(line):
        os.write(ours, f"{line}\n".encode())
        screen = b""
        while not (found := re.search(rb"<<(\S*)>>.*ready-2", screen, re.DOTALL)):
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 65536)
        return found[1].decode()

    try:
        printing = 'blockhaul() { echo "<""<${@: -1}>>"; }; PS1=ready-$((1 + 1))'
        enter(f"{setup}; {printing}; blockhaul")
        return {line: enter(f"blockhaul {line}\t") for line in COMPLETED}
    finally:
        process.kill()
        process.wait()
        os.close(ours)


@pytest.mark.slow
def test_bash_completes_commands_options_choices_and_paths(install):
    install("bash", "script")
    assert typed_with_tab(["bash", "--norc", "-i"], ". ./script") == COMPLETED


@pytest.mark.slow
def test_zsh_does_too(install):
    install("zsh", "_blockhaul")
    setup = "fpath=($PWD $fpath); autoload -U compinit; compinit -u -D"
    assert typed_with_tab(["zsh", "-f", "-i"], setup) == COMPLETED


@pytest.mark.slow
def test_fish_does_too(install):
    install("fish", "script")
    asked = (f"echo (complete -C 'blockhaul {line}' | cut -f1)" for line in COMPLETED)
    script = "; ".join(["function blockhaul; end", "source script", *asked])
    offered = subprocess.check_output(["fish", "--no-config", "-c", script], text=True)
    assert dict(zip(COMPLETED, offered.splitlines(), strict=True)) == COMPLETED
