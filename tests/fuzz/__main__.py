"""Fuzzes targets under atheris, guided by coverage. The status is 1 if any broke the contract."""

import argparse
import collections
import gc
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from types import FunctionType

import atheris

from tests.fuzz.contract import EndlessError, watching
from tests.fuzz.mutations import LONGEST, mutated
from tests.fuzz.registry import all_targets

TARGETS = all_targets()
RUNS, ACCEPTED, FAULTS = range(3)


def instrument_what_runs(work):
    """To instrument all of blockhaul would take longer than most targets are given."""
    reached = set()

    def note(frame, event, argument):
        reached.add(frame.f_code)

    threading.setprofile(note)
    sys.setprofile(note)
    work()
    sys.setprofile(None)
    threading.setprofile(None)
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        is_ours = function.__globals__.get("__name__", "").startswith("blockhaul")
        if is_ours and function.__code__ in reached:
            atheris.instrument_func(function)


def fuzz(target, seconds, output, counts):
    """libFuzzer ends the process. It would stop at a fault too, so it is not told of them."""
    (corpus := output / "corpus" / target.name).mkdir(parents=True, exist_ok=True)
    os.dup2(os.open(corpus.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
    os.dup2(2, 1)
    for seed in (seeds := target.seeds()):
        target.run(seed)  # imports and caches must not count as an input's memory
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    places, sound = set(), collections.deque(seeds, 50)

    def mutate(data, longest, seed):
        """Most of a corpus is refused early, so inputs that were accepted get turns as well."""
        rng = random.Random(seed)
        data = rng.choice((data, rng.choice(seeds), rng.choice(sound)))
        return (
            mutated(data, rng)[:longest] if rng.random() < 0.75 else atheris.Mutate(data, longest)
        )

    def run(data):
        counts[RUNS] += 1
        try:
            if accepts(target, data):
                counts[ACCEPTED] += 1
                sound.append(data)
        except (Exception, EndlessError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "blockhaul" in Path(frame.filename).parts]
            if (place := (type(error), *(ours or frames)[-1][:2])) not in places:
                places.add(place)
                counts[FAULTS] += 1
                name = f"{target.name}.{hashlib.sha1(data).hexdigest()[:8]}"
                (output / "failed" / name).write_bytes(data)
                (output / "failed" / f"{name}.txt").write_text(
                    traceback.format_exc(), errors="backslashreplace"
                )

    options = [f"-max_total_time={seconds}", f"-max_len={LONGEST}", "-timeout=120"]
    options += [
        f"-artifact_prefix={output}/failed/{target.name}.",
        "-cross_over=0",
        "-mutate_depth=1",
    ]
    with watching() as accepts:
        rng = random.Random()
        first = [*seeds, *(mutated(rng.choice(seeds), rng) for _ in range(target.rounds // 4))]
        instrument_what_runs(lambda: list(map(run, first)))
        atheris.Setup([sys.argv[0], *options, str(corpus)], run, custom_mutator=mutate)
        atheris.Fuzz()


def start(target, seconds, output):
    processes = multiprocessing.get_context("fork")
    counts = processes.RawArray("q", 3)
    process = processes.Process(None, fuzz, target.name, (target, seconds, output, counts))
    process.start()
    return process, counts


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="by default all")
    parser.add_argument("--seconds", type=int, default=10, help="for each target (default 10)")
    parser.add_argument("--jobs", type=int, default=1, help="targets at a time (default 1)")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"), metavar="DIR")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    if min(arguments.seconds, arguments.jobs) < 1:
        parser.error("--seconds and --jobs take 1 or more")
    (failed := arguments.output / "failed").mkdir(parents=True, exist_ok=True)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    targets, faults = [TARGETS[name] for name in arguments.targets or TARGETS], 0
    print(f"{'target':24}{'inputs':>10}{'accepted':>10}{'faults':>8}", flush=True)
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for first in range(0, len(targets), arguments.jobs):
            batch = targets[first : first + arguments.jobs]
            for process, counts in [
                start(each, arguments.seconds, arguments.output) for each in batch
            ]:
                process.join()
                faults += (own := counts[FAULTS] + bool(process.exitcode))
                row = f"{process.name:24}{counts[RUNS]:10}{counts[ACCEPTED]:10}{own:8}"
                died = f"  it died; see {arguments.output}/corpus/{process.name}.log"
                print(row + died * bool(process.exitcode), flush=True)
    sys.exit(f"the inputs and their tracebacks are in {failed}" if faults else 0)


main()
