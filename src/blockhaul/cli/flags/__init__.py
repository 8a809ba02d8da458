"""Every command and its flags, as data. It imports next to nothing, so that --help is quick.

The parser, the completion scripts and the keys of profiles are all made from it.
"""

from blockhaul.cli.flags import backups, export, fleet, keys, restores, services, upkeep
from blockhaul.cli.flags.kinds import Command, Flag

# A command of several words is in the group that its first words name.
COMMANDS = {
    "init": upkeep.INIT,
    "backup": backups.BACKUP,
    "restore": restores.RESTORE,
    "export": export.EXPORT,
    "commit": export.COMMIT,
    "repositories": restores.REPOSITORIES,
    "snapshots": restores.SNAPSHOTS,
    "ls": restores.LS,
    "diff": restores.DIFF,
    "stats": upkeep.STATS,
    "verify": upkeep.VERIFY,
    "forget": upkeep.FORGET,
    "pin": upkeep.PIN,
    "unpin": upkeep.UNPIN,
    "prune": upkeep.PRUNE,
    "repair": upkeep.REPAIR,
    "copy": upkeep.COPY,
    "import": backups.IMPORT,
    "run": backups.RUN,
    "doctor": backups.DOCTOR,
    "limit": backups.LIMIT,
    "untrack": backups.UNTRACK,
    **{f"key {name}": command for name, command in keys.COMMANDS.items()},
    **{f"fleet {name}": command for name, command in fleet.COMMANDS.items()},
    "gateway": services.GATEWAY,
    "hub": services.HUB,
    "spoke": services.SPOKE,
    "simulate": services.SIMULATE,
    "operator": services.OPERATOR,
    "completion": Command(
        "print a script that completes commands in a shell",
        "bash",
        Flag("SHELL", "bash, zsh or fish", choices=("bash", "zsh", "fish")),
    ),
}
GROUPS = {
    "": "fast, encrypted, deduplicating backup of large volumes",
    "key": "manage the passwords and key files that open a repository",
    "fleet": "look at and steer a hub: its spokes, policies and jobs",
    **{f"fleet {name}": summary for name, summary in fleet.GROUPS.items()},
}


def commands_of(group: str) -> dict[str, str]:
    """The words that may follow a group's, with their summaries."""
    depth, found = len(group.split()), {}
    for name in COMMANDS:
        if (words := name.split())[:depth] == group.split():
            path = " ".join(words[: depth + 1])
            found[words[depth]] = GROUPS.get(path) or COMMANDS[path].summary
    return found
