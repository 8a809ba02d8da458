import logging

from blockhaul.runtime.logs import logging_to_stderr

log = logging.getLogger("blockhaul.some.service")


def test_no_name_can_forge_a_line_or_steer_a_terminal(capsys):
    with logging_to_stderr():
        log.info("job %s", "a\nerror: \x1b[2J")
        log.error("it failed", exc_info=ValueError("b\nwarning: \x07"))
    assert capsys.readouterr().err.splitlines() == [
        r"job a\nerror: \x1b[2J",
        "error: it failed",
        "  ValueError: b",
        r"  warning: \x07",
    ]


def test_a_quiet_log_has_only_warnings(capsys):
    with logging_to_stderr(quiet=True):
        log.info("news")
        log.warning("trouble")
    assert capsys.readouterr().err == "warning: trouble\n"
