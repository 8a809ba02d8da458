"""The checks once the faults are over."""

import contextlib
import itertools
import json
import re
import time

import msgspec
import psutil
from msgspec.structs import replace

from benchmarks.soak.faults import FAULTS
from benchmarks.soak.guests import KINDS
from benchmarks.soak.lab import SIDES, STEADY, Lab
from benchmarks.soak.ledger import KEPT, POLICY, Ledger
from benchmarks.soak.run import PATIENCE, Run, wait_for
from blockhaul.fleet.records import ApplyPolicies

_LEAST_TRACKED = 0.9
_MUST_HAPPEN = (
    "writes",
    "discards",
    *(f"{kind} jobs succeeded" for kind in ("backup", "restore", "prune", "verify", "drill")),
    *(f"later {each.kind} backups tracked" for each in KINDS),
    *(f"exact reads of the {side} export" for side in SIDES),
    *(f"{fault} in mid-job" for fault in FAULTS),
    "prune commands succeeded",
    "snapshots forgotten",
    "packs deleted",
    "packs rewritten",
)


class Ending:
    def __init__(self, run: Run, lab: Lab, ledger: Ledger) -> None:
        self._run, self._lab, self._ledger = run, lab, ledger

    def check(self) -> None:
        self._count_packs()
        self._settle()
        self._check_pace()
        self._check_sources()
        self._check_machine()
        self._check_logs()
        self._check_coverage()
        self._prune()
        self._restore_all()
        verified = self._lab.command("verify", "--read-data")
        self._run.count("packs verified at the end", verified["packs_read"])

    def _count_packs(self) -> None:
        """By the gateways' logs, which lack the last prune."""
        done = {"PUT": set(), "DELETE": set()}
        for side in SIDES:
            for line in self._lab.access_log(side).read_text().splitlines():
                each = json.loads(line)
                if each["method"] in done and each["code"] == "OK" and "/data/" in each["key"]:
                    done[each["method"]].add(each["key"])
        left = {key.partition(".")[0] for key in self._lab.objects("data/")}
        deleted = {key.partition(".")[0] for key in done["DELETE"]} - left
        self._run.count("packs deleted", len(deleted))
        self._run.count("packs rewritten", sum(not key.endswith(".0") for key in done["PUT"]))

    def _settle(self) -> None:
        """Then one more backup of each volume, which must clear what killed ones left."""
        hub, ledger = self._lab.hub, self._ledger

        def is_idle() -> bool:
            ledger.catch_up(read_all=True)
            return not ledger.active

        hub.call("apply-policies", request=ApplyPolicies((replace(POLICY, paused=True),)))
        wait_for("the last jobs to end; some are stuck", is_idle, pause=2)
        hub.call("run-policy", POLICY.name)
        wait_for("the last backups to end; some are stuck", is_idle, pause=2)

    def _check_pace(self) -> None:
        """The victim's jobs need only end: a long one starts over at each kill."""
        run, ledger = self._run, self._ledger
        (self._lab.folder / "jobs.json").write_bytes(msgspec.json.encode(ledger.ended))
        jobs = (job for job in ledger.ended.values() if job.spoke_name == STEADY)
        longest = max((job.finished - job.created).total_seconds() for job in jobs)
        gaps = [0.0]
        for guest in ledger.guests.values():
            times = sorted(each.job.finished for each in ledger.reported if each.guest is guest)
            gaps += [(late - early).total_seconds() for early, late in itertools.pairwise(times)]
        for what, seconds in [
            ("the steady spoke's longest job", longest),
            ("between backups, at most", max(gaps)),
        ]:
            run.count(f"seconds: {what}", round(seconds))
            if seconds > PATIENCE:
                run.fail(f"{what}: {seconds:.0f} s")

    def _check_sources(self) -> None:
        for guest in self._ledger.guests.values():
            if len(left := guest.traces()) != guest.kept:
                self._run.fail(f"{guest.name} should keep {guest.kept} for tracking: {left}")

    def _check_machine(self) -> None:
        lab = self._lab
        spokes = [lab.services[f"spoke-{side}"].folder for side in SIDES]
        left = [*lab.temporary.iterdir()]
        left += [each for folder in spokes for each in (folder / "restored").iterdir()]
        left += [each for folder in spokes for each in (folder / "state").rglob(".*")]
        if left:
            self._run.fail(f"files were left: {', '.join(map(str, left))}")
        time.sleep(2)
        known = {each.process.pid for each in lab.services.values() if each.process}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("TMPDIR") == str(lab.temporary)
                if is_ours and process.pid not in known:
                    self._run.fail(f"process {process.pid} was left: {process.cmdline()}")

    def _check_logs(self) -> None:
        for log in self._lab.folder.glob("*/log"):
            if re.search(r"^Traceback ", log.read_text(errors="replace"), re.MULTILINE):
                self._run.fail(f"there is a traceback in {log}")

    def _check_coverage(self) -> None:
        counts = self._run.counts
        if missing := [each for each in _MUST_HAPPEN if not counts[each]]:
            self._run.fail(f"these never happened: {'; '.join(missing)}")
        for kind in (each.kind for each in KINDS):
            tracked = counts[f"later {kind} backups tracked"]
            if tracked < _LEAST_TRACKED * (tracked + counts[f"later {kind} backups read in full"]):
                self._run.fail(f"too many {kind} backups were read in full")

    def _prune(self) -> None:
        """The first fences the dead. The second must leave nothing for the third."""
        for _ in range(3):
            done = self._lab.command("prune", "--grace", "0", "--dead-after", "0")
        if done["packs_deleted"] or done["snapshots_removed"] or done["deferred"]:
            self._run.fail(f"two prunes left garbage: {done}")
        if leases := self._lab.objects("leases/"):
            self._run.fail(f"leases were left: {leases}")
        packs = [key.partition(".")[0] for key in self._lab.objects("data/")]
        if len(packs) != len(set(packs)):
            self._run.fail("old generations of packs were left")

    def _restore_all(self) -> None:
        run, lab, ledger = self._run, self._lab, self._ledger
        listed = lab.command("snapshots")
        if len(lab.objects("snapshots/")) != len(listed):
            run.fail("checkpoints or fences were left")
        reported = {each.snapshot for each in ledger.reported}
        for guest in ledger.guests.values():
            own = {each["snapshot"] for each in listed if each["name"] == guest.name}
            # A commit that lands after its attempt was given up is sound, and retention counts it.
            run.count("snapshots left that no job reported", unreported := len(own - reported))
            newest = [each.snapshot for each in reversed(ledger.reported) if each.guest is guest]
            if lost := set(newest[: KEPT - unreported]) - own:
                run.fail(f"retention should have kept {sorted(lost)} of {guest.name}")
        for each in listed:
            (job,) = (tag.removeprefix("job:") for tag in each["tags"] if tag.startswith("job:"))
            lab.command("restore", each["snapshot"], target := lab.folder / each["snapshot"])
            ledger.compare(ledger.ended[job], target, "at the end")
