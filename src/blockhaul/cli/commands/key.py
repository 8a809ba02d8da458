"""`blockhaul key`."""

from argparse import Namespace
from collections.abc import Sequence

from blockhaul.api import Key
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, fields_of, time_document
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.reports import local_time
from blockhaul.cli.secrets import get_secret
from blockhaul.cli.statuses import DONE


def key(arguments: Namespace) -> int:
    actions = {"add": _add, "list": _list, "passwd": _passwd, "remove": _remove}
    return actions[arguments.command.removeprefix("key ")](arguments)


def _add(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        secret = get_secret(arguments, prefix="new-", creating=True)
        key = repository.add_key(
            secret, write_only=arguments.write_only, label=arguments.label or ""
        )
    return _report_key(arguments, key, f"added the {'write-only ' * key.write_only}key {key.id}")


def _list(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        keys = repository.keys()
    if arguments.json:
        print_json([_key_document(key) for key in keys])
    else:
        _print_keys(keys)
    return DONE


def _passwd(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        key = repository.change_secret(get_secret(arguments, prefix="new-", creating=True))
    return _report_key(arguments, key, f"the secret is changed; its key is now {key.id}")


def _remove(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        key = repository.remove_key(arguments.key, dry_run=arguments.dry_run)
    say(
        "removing a key revokes nothing already copied: whoever held it may have kept the "
        "keyring. To shut them out, take away their access to the store"
    )
    verb = "would remove" if arguments.dry_run else "removed"
    return _report_key(arguments, key, f"{verb} the key {key.id}", dry_run=arguments.dry_run)


def _report_key(arguments: Namespace, key: Key, line: str, **more: object) -> int:
    if arguments.json:
        print_json(_key_document(key) | more)
    else:
        print_lines(line)
    return DONE


def _key_document(key: Key) -> Document:
    fields = fields_of(key, "kind current write_only label host")
    return {"key": key.id, "time": key.time and time_document(key.time)} | fields


def _print_keys(keys: Sequence[Key]) -> None:
    rows = [
        [
            key.id + " *" * key.current,
            key.kind,
            "full" if key.can_read else "write-only" if key.write_only else "",
            local_time(key.time) if key.time else "",
            key.host,
            key.label,
        ]
        for key in keys
    ]
    print_table([["ID (* in use)", "KIND", "ACCESS", "ADDED", "HOST", "LABEL"], *rows])
