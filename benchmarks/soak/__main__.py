"""Back up changing volumes through a real fleet while its processes are killed, and check all."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import blockhaul
from benchmarks.soak.ending import Ending
from benchmarks.soak.exports import Export
from benchmarks.soak.faults import Faults
from benchmarks.soak.growth import LEAST_MINUTES, Growth, Use, thirds
from benchmarks.soak.guests import KINDS, Guest, RunningGuest
from benchmarks.soak.lab import SIDES, STEADY, Lab, running_lab
from benchmarks.soak.ledger import POLICY, Ledger
from benchmarks.soak.run import Run, SoakError, wait_for
from benchmarks.soak.sabotage import SABOTAGE
from blockhaul.fleet.records import ApplyPolicies
from tests.support import ceph

PROGRAMS = (*ceph.PROGRAMS, "minio", "nbdcopy", "qemu-io", "qemu-nbd", "qemu-system-x86_64")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="gets a new folder for the logs")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the changes and the faults")
    parser.add_argument(
        "--sabotage", choices=SABOTAGE, action="append", default=[], help="the soak must then fail"
    )
    options = parser.parse_args()
    if not options.minutes >= 1:
        parser.error("--minutes must be 1 or more")
    if missing := [each for each in PROGRAMS if not shutil.which(each)]:
        parser.error(f"install {', '.join(missing)}; benchmarks/README.md says how")
    return options


def soak(run: Run, lab: Lab, sabotage: list[str]) -> None:
    run.say(f"blockhaul is {code_of_children(lab)}")
    guests = [kind(run, lab, side) for side in SIDES for kind in KINDS]
    for side in SIDES:
        lab.start_spoke(side, {each.kind: each.source for each in guests if each.side == side})
    ledger, growth = Ledger(run, lab, guests), Growth(run, lab, lambda: steady(lab, guests))
    lab.hub.call("apply-policies", request=ApplyPolicies((POLICY,)))
    following = run.spawn(ledger.follow)
    exports = [Export(run, lab, ledger, side) for side in SIDES]
    work = [growth.watch, *(each.live for each in guests), *(each.serve for each in exports)]
    threads = [run.spawn(each) for each in work]
    try:
        if sabotage:
            wait_for("the first backups", lambda: len(ledger.reported) >= len(guests))
            for name in sabotage:
                SABOTAGE[name](lab, guests)
        threads += [run.spawn(each) for each in Faults(run, lab).threads()]
        run.over.wait(run.seconds)
        run.over.set()
        run.say("the faults are over")
        for each in threads:
            each.join()
        ledger.closed.set()
        following.join()
        growth.judge(lab.folder / "samples.json")
        Ending(run, lab, ledger).check()
    finally:
        run.over.set()
        ledger.closed.set()
        print_tables(run, ledger, growth)


def code_of_children(lab: Lab) -> str:
    command = [sys.executable, "-c", "import blockhaul; print(blockhaul.__file__, end='')"]
    found = subprocess.check_output(command, env=lab.environment(), cwd=lab.folder, text=True)
    if found != blockhaul.__file__:
        raise SoakError(f"children would run {found}; make PYTHONPATH absolute")
    return found


def steady(lab: Lab, guests: list[Guest]) -> dict[str, int]:
    """With QEMU, to which every backup hands descriptors and nodes."""
    named = {name: each.process for name, each in lab.services.items() if name.endswith(STEADY)}
    named |= {f"qemu-{it.side}": it.qemu.process for it in guests if isinstance(it, RunningGuest)}
    return {name: process.pid for name, process in named.items() if process}


def print_tables(run: Run, ledger: Ledger, growth: Growth) -> None:
    for title, counts in [("event", run.counts), ("setback that was overcome", ledger.setbacks)]:
        print(f"\n| {title} | count |\n|---|---:|")
        print(*(f"| {what} | {count:,} |" for what, count in sorted(counts.items())), sep="\n")
    print(f"\n| process, in each third | {' | '.join(Use._fields)} |\n|---|" + "---:|" * 5)
    for name, samples in growth.samples.items():
        if len(samples) >= 3:
            columns = zip(*thirds(samples), strict=True)
            cells = (", ".join(f"{value:.0f}" for value in each) for each in columns)
            print(f"| {name} | {' | '.join(cells)} |")
    if run.seconds < 60 * LEAST_MINUTES:
        print(f"\nGrowth is judged only in a soak of {LEAST_MINUTES} minutes or more.")


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop the servers
    options.work.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=options.work.resolve()))
    run = Run(60 * options.minutes, options.seed)
    run.say(f"seed {run.seed}; the logs are in {folder}")
    try:
        with running_lab(folder) as lab:
            soak(run, lab, options.sabotage)
    except SoakError as error:
        run.fail(str(error))
    print(f"\nIt used {sum(os.times()[:4]) / run.elapsed:.2f} cores for {run.elapsed:.0f} s.")
    print(*(f"FAILED: {each}" for each in run.failures), sep="\n")
    print(f"{len(run.failures)} failures")
    return int(bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
