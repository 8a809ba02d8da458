"""Two exports of pinned snapshots, which `nbdcopy` reads again and again while prunes move their
blocks."""

import socket
import subprocess
import time

from benchmarks.soak.faults import EXPORT_KILL, note, usual_gap
from benchmarks.soak.lab import OTHER, STEADY, Lab
from benchmarks.soak.ledger import Ledger, Reported
from benchmarks.soak.model import difference, state_of
from benchmarks.soak.run import PATIENCE, Run, wait_for
from benchmarks.soak.services import spare_port

_PAUSE = 15


class Export:
    def __init__(self, run: Run, lab: Lab, ledger: Ledger, side: str) -> None:
        self._run, self._lab, self._ledger, self._side = run, lab, ledger, side
        self._port, self._chance = spare_port(), run.chance(f"export {side}")
        environment = lab.environment("export", OTHER[side])
        self._service = lab.add(f"export-{side}", (), environment, self._listens)
        self._shown: Reported | None = None

    def serve(self) -> None:
        """The victim is killed in the middle of a read, and comes back with another snapshot."""
        run = self._run
        while not run.over.is_set() and self._start():
            due = time.monotonic() + self._chance.uniform(0.3, 1.7) * usual_gap(run)
            self._read()
            while self._side == STEADY or time.monotonic() < due:
                if run.over.wait(_PAUSE):
                    return
                self._read()
            self._read(kill_after=self._chance.uniform(0, 1.5))

    def _start(self) -> bool:
        while not (choice := self._choices()):
            if self._run.over.wait(1):
                return False
        if self._shown:
            self._mark("unpin", self._shown.snapshot)
        self._shown = self._chance.choice(choice)
        self._mark("pin", self._shown.snapshot)
        limits = (
            "--cache-size",
            "8M",
            "--limit-download",
            "8MiB/s",
        )  # so that reads need the store
        where = ("--nbd", self._port)
        self._service.command = self._lab.argv("export", self._shown.snapshot, *where, *limits)
        self._service.start(may_lack_its_store=True)
        return True

    def _choices(self) -> list[Reported]:
        """Not a volume's first, whose packs would stay whole for as long as it is pinned."""
        own = [each for each in self._ledger.reported if each.guest.side == self._side]
        by_guest = ([each for each in own if each.guest is it] for it in {it.guest for it in own})
        newest = ([each for each in reported[1:] if each.state][-1:] for reported in by_guest)
        return sorted((each for found in newest for each in found), key=lambda it: it.guest.name)

    def _mark(self, action: str, snapshot: str) -> None:
        def is_done() -> bool:
            return not self._lab.attempt(action, snapshot, tenant="operator").returncode

        wait_for(f"`{action} {snapshot}` to succeed", is_done, pause=2)

    def _read(self, kill_after: float | None = None) -> None:
        copy = self._service.folder / "copy.img"
        command = ["nbdcopy", f"nbd://127.0.0.1:{self._port}", copy]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
            try:
                if kill_after is not None:
                    time.sleep(kill_after)
                    met_a_read = client.poll() is None
                    self._service.kill()
                    note(self._run, EXPORT_KILL, met_a_read)
                errors = client.communicate(timeout=PATIENCE)[1]
            finally:
                client.kill()
        what = f"snapshot {self._shown.snapshot} from {self._service.name}"
        if client.returncode:
            if kill_after is None:
                self._run.fail(f"nbdcopy could not read {what}: {errors}")
        elif wrong := difference(state_of(copy.read_bytes()), [self._shown.state]):
            self._run.fail(f"{what} is wrong: {wrong}")
        else:
            self._run.count(f"exact reads of the {self._side} export")
        copy.unlink(missing_ok=True)

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
