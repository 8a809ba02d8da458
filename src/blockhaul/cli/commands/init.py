"""`blockhaul init`."""

from argparse import Namespace

from blockhaul.cli.connect import connect
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.statuses import DONE
from blockhaul.runtime.units import counted, duration_text

_DAY = 86400
_FIELDS = ("location", "block_size", "storage_class", "object_lock", "object_lock_mode")


def init(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        location = repository.location
    lock, mode = repository.object_lock, repository.object_lock_mode
    if arguments.json:
        fields = {name: getattr(repository, name) for name in _FIELDS}
        print_json({"repository": repository.id, **fields})
    else:
        print_lines(f"created a repository at {location}")
        if repository.storage_class != "STANDARD":
            print_lines(f"its data goes to the storage class {repository.storage_class}")
        if lock:
            length = counted(lock // _DAY, "day") if lock % _DAY == 0 else duration_text(lock)
            print_lines(f"its objects are locked for {length}, in {mode} mode")
    if lock:
        say("run `blockhaul prune` regularly: it renews the locks on what snapshots still need")
    say("keep the password or key file safe: without it, nothing can be restored")
    return DONE
