from pathlib import Path

import pytest

from blockhaul.cli.arguments import parse
from blockhaul.cli.secrets import get_secret
from tests.cli.harness import on_terminal

PASSWORD = "correct hörse"


def material(*options):
    return get_secret(parse(["stats", *options])).material


@pytest.mark.slow
def test_one_password_opens_from_a_prompt_a_file_a_command_and_the_environment(bare, monkeypatch):
    typed = on_terminal("init", "-r", "repo", answers=[PASSWORD + "\n"] * 2)
    assert typed.status == 0
    assert "correct" not in typed.out
    Path("password").write_text(PASSWORD, "utf-8")
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "wrong")
    assert bare("stats", "-r", "repo", "--password-file", "password").status == 0
    assert material("--password-command", "cat password") == PASSWORD.encode()
    assert material() == b"wrong"


def test_a_variable_names_the_key_file_unless_an_option_names_a_secret(bare, monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_KEY_FILE", "site.key")
    assert "generated the key file site.key" in bare("init", "-r", "repo").err
    assert bare("key", "add", "-r", "repo").failed(2, "no new secret")
    assert material() == material("--key-file", "site.key")
    assert material("--password-command", "echo typed") == b"typed"
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", PASSWORD)
    assert bare("stats", "-r", "repo").failed(2, "both set")
    monkeypatch.setenv("BLOCKHAUL_KEY_FILE", "")
    assert bare("stats", "-r", "repo").failed(2, "BLOCKHAUL_KEY_FILE is empty")


def test_a_new_password_comes_from_its_own_variable(bare, cli, monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "not this one")
    monkeypatch.setenv("BLOCKHAUL_NEW_PASSWORD", PASSWORD)
    assert cli("key", "passwd", "--json").json["kind"] == "password"
    assert bare("stats", "-r", "repo", "--password-command", f"echo {PASSWORD}").status == 0


@pytest.mark.parametrize(
    ("answers", "status", "message"),
    [(["a\n", "b\n"], 2, "differ"), (["\x04"], 2, "no password"), (["\x03"], 130, "interrupted")],
)
def test_a_prompt_that_goes_wrong_makes_no_repository(bare, answers, status, message):
    assert on_terminal("init", "-r", "repo", answers=answers).failed(status, message)
    assert not Path("repo").exists()


@pytest.mark.parametrize(
    "content",
    [
        PASSWORD.encode(),
        PASSWORD.encode("utf-8-sig") + b"\r\n",
        b"\n" + PASSWORD.encode() + b"\r",
        PASSWORD.encode() + b"\nnote: caf\xe9\n",
        "correct ho\u0308rse\n".encode(),
    ],
)
def test_a_password_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "password").write_bytes(content)
    assert material("--password-file", str(tmp_path / "password")) == PASSWORD.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "empty"),
        (PASSWORD.encode("utf-16"), "not UTF-8"),
        (PASSWORD.encode("latin-1"), "not UTF-8"),
        ("secret".encode("utf-16-le"), "U+0000"),
        (b"secret \n", "U+0020"),
        ("two\xa0words".encode(), "U+00A0"),
        (b"\x1b[32msecret\x1b[0m", "U+001B"),
    ],
)
def test_a_new_password_that_nobody_could_type_again_is_refused(bare, content, message):
    Path("password").write_bytes(content)
    assert bare("init", "-r", "repo", "--password-file", "password").failed(2, message)


def test_an_existing_password_keeps_its_spaces_with_a_warning(capsys):
    assert material("--password-command", "echo 'secret '") == b"secret "
    assert "U+0020" in capsys.readouterr().err


def test_a_key_file_survives_another_editor(cli):
    key = Path("key").read_text().strip()
    for form in ("{}", "{}\r\n", "\ufeff{}\n", "\n{} \n\n"):
        Path("key").write_bytes(form.format(key).encode())
        assert cli("stats").status == 0


def test_a_secret_that_cannot_be_had_is_wrong_usage(bare, cli):
    Path("short").write_text("secret")
    for options, message in [
        ((), "no terminal"),
        (("--key-file", "absent"), "No such file"),
        (("--key-file", "short"), "--password-file"),
        (("--password-file", "absent"), "No such file"),
        (("--password-command", "echo hunter2; exit 3"), "status 3"),
    ]:
        outcome = bare("stats", "-r", "repo", *options)
        assert outcome.failed(2, message)
        assert "hunter2" not in outcome.err


def test_an_interrupt_works_though_the_parent_had_blocked_it(bare):
    blocked = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])"
    outcome = on_terminal("init", "-r", "repo", answers=["\x03"], prelude=blocked)
    assert outcome.failed(130, "interrupted")
