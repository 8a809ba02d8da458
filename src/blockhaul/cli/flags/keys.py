"""What follows `blockhaul key`."""

from blockhaul.cli.flags import shared
from blockhaul.cli.flags.kinds import Command, Flag

_NEW = shared.secret("new secret (or BLOCKHAUL_NEW_PASSWORD, or a prompt)", "new-", is_new=True)

COMMANDS = {
    "add": Command(
        "add a password or key file",
        "--write-only --new-key-file agent.key",
        Flag("--write-only", "it can back up, and cannot read data"),
        Flag("--label TEXT", "shown by `key list`"),
        _NEW,
        *shared.repository(),
    ),
    "list": Command("list the keys", "--json", shared.AS_OF, *shared.repository()),
    "passwd": Command(
        "replace the secret in use", "--new-password-file new.txt", _NEW, *shared.repository()
    ),
    "remove": Command(
        "remove a key",
        "3fa4c2d1",
        Flag("ID", "the key's id or its prefix", dest="key"),
        shared.DRY_RUN,
        *shared.repository(),
    ),
}
