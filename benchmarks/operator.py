"""The operator's memory, and its cap on movers, with many PVCs in one Schedule.

The control plane is real, and so is the operator, under the chart's rights. Volumes hold no data,
and a mover is a thread that reports success. The first ones wait, so that they pile up to the cap.
"""

import argparse
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.kubernetes.operator.rig import MIB, Operator, Tenant, install, pretending
from tests.support.kube.api import dig, wait_for
from tests.support.kube.cluster import run_cluster

MEMORY_TARGET = 200 * MIB


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operator", description=__doc__)
    add = parser.add_argument
    add("--work", type=Path, required=True, metavar="DIR", help="for the cluster's files")
    add("--pvcs", type=int, default=500, metavar="N", help="default 500")
    add("--movers-per-node", type=int, default=8, metavar="N", help="on two nodes (default 8)")
    add("--hold", type=float, default=10, metavar="S", help="for the first movers (default 10)")
    add("--patience", type=float, default=1800, metavar="S", help="for the Backup (default 1800)")
    return parser.parse_args()


def peak_memory(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def run_schedule(home: Tenant, patience: float) -> tuple[dict, float, float]:
    """Returns the Backup's status, and the seconds until all was cut and until its end."""
    template = {"repository": "main", "pvcSelector": {}}
    home.make("Schedule", "all", schedule="@yearly", template=template)
    began, cut = time.monotonic(), 0.0
    home.annotate("Schedule", "all", "run")
    name = home.until("Schedule", "all", "lastBackup")["lastBackup"]
    while "completionTime" not in (status := dig(home.get("Backup", name), "status", {})):
        if (seconds := time.monotonic() - began) > patience:
            break
        cut = cut or seconds * (status.get("phase") == "Moving")
        time.sleep(1)
    return status, cut, time.monotonic() - began


def measure(cluster, operator: Operator, options: argparse.Namespace) -> bool:
    starts = []

    def work(pod: dict, task: dict, stopped: threading.Event) -> None:
        if task["kind"] == "backup":
            starts.append(time.monotonic())
            stopped.wait(max(starts[0] + options.hold - time.monotonic(), 0))

    cluster.kubelet.pretend = pretending(cluster.api, work)
    home, names = Tenant(cluster), [f"disk-{number}" for number in range(options.pvcs)]
    for name in names:
        home.claim(name, wait=False)
    operator.start("--movers-per-node", str(options.movers_per_node))
    home.make(
        "Repository", "main", url="s3://unused", endpoint="http://127.0.0.1:1", secretName="a"
    )
    home.until("Repository", "main", "id")
    for name in names:
        cluster.handle(name, home.name)
    process, idle = psutil.Process(operator.pid), peak_memory(operator.pid)
    before = sum(process.cpu_times()[:2])
    status, cut, seconds = run_schedule(home, options.patience)
    cpu, peak = sum(process.cpu_times()[:2]) - before, peak_memory(operator.pid)
    most, bases = max(cluster.kubelet.most_at_once.values()), Counter(home.bases())
    if status.get("phase") == "Completed":
        wait_for(lambda: not home.all("Move"), "the last Move")
    left = len(home.all("Job")) + len(home.all("PersistentVolumeClaim")) - len(names)
    rows = {
        "Backup": f"{status.get('phase')}, {status.get('progress', '').partition(',')[0]}",
        "all snapshots cut": f"{cut:.0f} s",
        "whole Backup": f"{seconds:.0f} s",
        "operator's CPU": f"{cpu:.1f} s",
        "operator's memory before": f"{idle / MIB:.0f} MiB",
        "operator's peak memory": f"{peak / MIB:.0f} MiB (target {MEMORY_TARGET // MIB})",
        "most movers on a node": f"{most} (cap {options.movers_per_node})",
        "movers started": str(len(starts)),
        "VolumeSnapshots kept": str(bases.total()),
        "Jobs and PVCs left over": str(left),
    }
    print("| | |\n|---|---|", *(f"| {key} | {value} |" for key, value in rows.items()), sep="\n")
    is_whole = status.get("phase") == "Completed" and bases == Counter(names) and not left
    return is_whole and peak < MEMORY_TARGET and most <= options.movers_per_node


def main() -> int:
    options = parse_arguments()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as folder, run_cluster(folder) as cluster:
        install(cluster)
        operator = Operator(cluster)
        try:
            return int(not measure(cluster, operator, options))
        finally:
            operator.kill()
            (options.work / "operator.log").write_text(operator.log())


if __name__ == "__main__":
    sys.exit(main())
