"""The pre-command and the post-command, around the instant of a capture."""

import contextlib
from dataclasses import replace

import pytest

from blockhaul import BlockhaulError, BusyError, UsageError, VolumeError
from tests.support.volumes import PlainSource, SparseVolume


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").touch()
    return tmp_path / "log"


HOOKS = {"pre_command": "echo pre >> log", "post_command": "echo post >> log"}


class LoggingSource(PlainSource):
    def __init__(self, log, *, fail_at=None, error=VolumeError, identity="disk", **capture):
        super().__init__(SparseVolume.of(b"content"), identity)
        self._log, self._fail_at, self._error, self._capture = log, fail_at, error, capture
        volume = self.volumes["disk"]
        read = volume.read_into
        volume.read_into = lambda *arguments: (self.note("read"), read(*arguments))

    def note(self, step):
        with self._log.open("a") as file:
            print(step, file=file)
        if step == self._fail_at:
            raise self._error("injected")

    def claim(self, request):
        self.note("claim")
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def capture(self, request):
        self.note("capture")
        with super().capture(request) as capture:
            yield replace(capture, **self._capture)
        self.note("commit")


@pytest.mark.parametrize(
    ("held", "steps"),
    [(True, "claim pre capture post read commit"), (False, "claim pre capture read post commit")],
)
def test_the_post_command_runs_as_soon_as_writes_cannot_reach_the_snapshot(rig, log, held, steps):
    rig.backup(LoggingSource(log, held=held), **HOOKS)
    assert log.read_text().split() == steps.split()


def test_all_sources_are_captured_between_one_pair_of_commands(rig, log):
    rig.repo.backup([LoggingSource(log, held=True, identity=name) for name in "ab"], **HOOKS)
    assert log.read_text().split()[:6] == ["claim", "claim", "pre", "capture", "capture", "post"]


@pytest.mark.parametrize("step", ["capture", "read"])
@pytest.mark.parametrize("error", [VolumeError, KeyboardInterrupt])
def test_the_post_command_runs_once_when_the_backup_fails(rig, log, step, error):
    with pytest.raises(error):
        rig.backup(LoggingSource(log, fail_at=step, error=error), **HOOKS)
    assert log.read_text().split()[-2:] == [step, "post"]


def test_a_source_that_is_busy_runs_neither_command(rig, log):
    with pytest.raises(BusyError):
        rig.backup(LoggingSource(log, fail_at="claim", error=BusyError), **HOOKS)
    assert log.read_text().split() == ["claim"]


def test_a_failed_pre_command_aborts_and_the_post_command_still_runs(rig, log):
    with pytest.raises(BlockhaulError, match="pre-command failed with status 7") as caught:
        rig.backup(LoggingSource(log), **HOOKS | {"pre_command": "exit 7 # secret"})
    assert "secret" not in str(caught.value)
    assert log.read_text().split() == ["claim", "post"]
    assert not rig.store.requests("put")


def test_a_failed_post_command_fails_the_run_and_keeps_the_snapshot(rig, log):
    source = LoggingSource(log, held=True)
    with pytest.raises(BlockhaulError, match="is saved, but the post-command failed") as caught:
        rig.backup(source, post_command="exit 3")
    assert rig.ids()[0] in str(caught.value)
    assert source.commits == 1


@pytest.mark.parametrize(
    ("frozen", "hooks", "consistency"),
    [
        (False, {}, "crash"),
        (False, {"post_command": "true"}, "crash"),
        (False, HOOKS, "hooked"),
        (True, {}, "frozen"),
        (True, HOOKS, "frozen+hooked"),
    ],
)
def test_the_snapshot_records_how_it_was_taken(rig, log, frozen, hooks, consistency):
    rig.backup(LoggingSource(log, frozen=frozen), **hooks)
    assert rig.repo.find("disk").consistency == consistency


def test_commands_get_the_name_as_text_and_no_password(rig, log, monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "secret")
    command = 'echo "$BLOCKHAUL_NAME,$BLOCKHAUL_SOURCE,$BLOCKHAUL_PASSWORD" > log'
    rig.backup(PlainSource(SparseVolume(0), "it"), name="$(exit 1) '", pre_command=command)
    assert log.read_text() == "$(exit 1) ',it,\n"


def test_an_empty_command_is_refused(rig):
    with pytest.raises(UsageError, match="empty"):
        rig.backup(SparseVolume(0), pre_command=" ")
