"""Kills and outages. Each kind has its own thread, so they overlap."""

import json
import signal
import subprocess
import time
from collections.abc import Callable
from typing import TextIO

from benchmarks.soak.lab import SIDES, STEADY, VICTIM, Lab
from benchmarks.soak.run import Run, wait_for

DEAD_AFTER = "20s"
"""A killed backup would hold every prune up for 40 minutes. This also fences some that live."""
KILLS = tuple(f"kill -9 of {each}" for each in ("a spoke", "a hub", "a gateway", "MinIO"))
STALL, PRUNE_KILL, EXPORT_KILL = "SIGSTOP of MinIO", "kill -9 of a prune", "kill -9 of an export"
FAULTS = (*KILLS, STALL, PRUNE_KILL, EXPORT_KILL)
_USUAL_GAP = 75
_LONGEST_AIM = 20


def usual_gap(run: Run) -> float:
    return min(_USUAL_GAP, run.seconds / 4)


def note(run: Run, fault: str, met_a_job: bool) -> None:
    run.count(fault)
    run.count(f"{fault} in mid-job", met_a_job)
    run.say(fault + " in mid-job" * met_a_job)


class Faults:
    def __init__(self, run: Run, lab: Lab) -> None:
        self._run, self._lab = run, lab

    def threads(self) -> list[Callable[[], None]]:
        spoke, hub, gateway, _ = KILLS
        return [
            lambda: self._kill_now_and_then(spoke, f"spoke-{VICTIM}", VICTIM),
            lambda: self._kill_now_and_then(hub, f"hub-{VICTIM}", VICTIM),
            lambda: self._kill_now_and_then(gateway, f"gateway-{VICTIM}", STEADY),
            self._take_the_store_away,
            self._prune_now_and_then,
        ]

    def _kill_now_and_then(self, fault: str, name: str, dependent: str) -> None:
        """`dependent` is the spoke whose jobs it hurts."""
        run, service, chance = self._run, self._lab.services[name], self._run.chance(fault)
        while not run.over.wait(chance.uniform(0.3, 1.7) * usual_gap(run)):
            met_a_job = self._aim([dependent], chance.uniform(0, 2))
            service.kill()
            note(run, fault, met_a_job)
            run.over.wait(chance.uniform(0, 8))
            service.start(may_lack_its_store=name.startswith("gateway"))

    def _take_the_store_away(self) -> None:
        run, store, chance = self._run, self._lab.services["minio"], self._run.chance("store")
        turn = 0
        while not run.over.wait(chance.uniform(0.3, 1.7) * usual_gap(run)):
            met_a_job, turn = self._aim(SIDES, chance.uniform(0, 2)), turn + 1
            if turn % 2:
                store.kill()
                note(run, KILLS[-1], met_a_job)
                run.over.wait(chance.uniform(0, 15))
                store.start()
            else:
                store.process.send_signal(signal.SIGSTOP)
                note(run, STALL, met_a_job)
                run.over.wait(chance.uniform(3, 45))  # some outlast the clients' 30 s
                store.process.send_signal(signal.SIGCONT)

    def _aim(self, sides: list[str], delay: float) -> bool:
        """Wait until one of these spokes has had a job for `delay`, or for less if that fails."""
        deadline = time.monotonic() + _LONGEST_AIM

        def is_working() -> bool:
            return any(map(self._lab.is_working, sides))

        while time.monotonic() < deadline:
            if is_working():
                time.sleep(delay := delay * 0.75)
                if is_working():
                    return True
            time.sleep(0.2)
        return False

    def _prune_now_and_then(self) -> None:
        """As an operator would, beside the hub's prunes. The one after a kill is let finish."""
        run, lab, chance = self._run, self._lab, self._run.chance("prune")
        command = lab.argv("prune", "--grace", "0", "--dead-after", DEAD_AFTER, "--wait")
        (folder := lab.folder / "prunes").mkdir()
        status = 0
        while not run.over.wait(chance.uniform(0.1, 0.5) * usual_gap(run)):
            side = chance.choice(SIDES)
            with (folder / "log").open("a") as log, lab.access_log(side).open() as requests:
                requests.seek(0, 2)
                environment = lab.environment("pruner", side)
                process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
                try:
                    if status != -signal.SIGKILL:
                        self._let_it_write(process, requests, 1 + int(chance.expovariate(0.15)))
                        process.kill()
                    wait_for("a prune to end", lambda it=process: it.poll() is not None)
                finally:
                    process.kill()
                    status = process.wait()
            if status == -signal.SIGKILL:
                note(run, PRUNE_KILL, met_a_job=True)
            elif status in (0, 1):  # it gives up if the store is down when it starts
                run.count("prune commands " + ("failed" if status else "succeeded"))
            else:
                run.fail(f"a prune exited {status}; see {log.name}")

    @staticmethod
    def _let_it_write(process: subprocess.Popen, requests: TextIO, writes: int) -> None:
        """Until the gateway has logged so many of its puts and deletes, but for probes."""
        unread = ""

        def is_time() -> bool:
            nonlocal unread, writes
            *lines, unread = (unread + requests.read()).split("\n")
            for each in (json.loads(line) for line in lines if '"pruner"' in line):
                writes -= each["method"] in ("PUT", "DELETE") and "/probes/" not in each["key"]
            return writes <= 0 or process.poll() is not None

        wait_for("a prune to end", is_time, pause=0.01)
