"""The shape of what each command prints with --json.

The real commands run, on a repository and a hub that answer with specimens. So fields that take a
rare event, such as damage or a thaw, are there too. Nothing is connected to.
"""

import contextlib
import functools
import io
import json
import os
import re
import tempfile
import typing
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import msgspec

from blockhaul import Budget, Limits, OldRepository, Repository
from blockhaul.cli.control import Running, limits_of
from blockhaul.cli.flags import COMMANDS
from blockhaul.cli.main import main
from blockhaul.cli.resources import RATES
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.protocol import Inventory
from blockhaul.fleet.routes import ROUTES
from blockhaul.fleet.simulation.ledger import Tally
from blockhaul.gateway.processes import Endpoints
from tests.compatibility.record import Entry
from tests.compatibility.specimens import returned_by, specimen

_DEPTHS = range(3)
_ERROR = "any failure"
# What to run, where that is not the example in the command's help. A `;` parts several runs.
_LINES = {
    _ERROR: "backup --json",
    "backup": "backup disk",
    "backup --each": "backup --each disk",
    "doctor": "doctor --cpus 0.5; doctor --cpus 0.5 --limit-upload 1Gbit --limit-download 1Gbit "
    "--limit-read 1Gbit --limit-iops 1",
    "export": "export db --nbd 127.0.0.1:0; export disk --nbd 127.0.0.1:0",
    "export --nvme": "export db --nvme 127.0.0.1:0; export disk --nvme 127.0.0.1:0",
    "forget ID": "forget 3fa4c2d1",
    "import": "import cinder old",
    "import --list": "import cinder old --list",
    "import --restore": "import cinder old --restore 3fa4c2d1 out",
    "key add": "key add --new-password-file password",
    "key passwd": "key passwd --new-password-file password",
    "limit": "limit",
    "run": "run all --config profiles.toml; run least --config profiles.toml",
    "stats": "stats",
    "stats --cost": "stats --cost",
    "untrack": "untrack disk",
    "fleet whoami": "fleet whoami",
    "fleet volumes show": "fleet volumes show db",
    "fleet repositories set": "fleet repositories set * --max-jobs 1",
    "fleet policies run": "fleet policies run nightly",
    "fleet policies run --wait": "fleet policies run nightly --wait",
    "fleet jobs start": "fleet jobs start backup db",
    "fleet jobs start --wait": "fleet jobs start backup db --wait",
    "fleet jobs submit": "fleet jobs submit jobs.toml",
    "fleet jobs submit --wait": "fleet jobs submit jobs.toml --wait",
    "hub --new-admin-token": "hub --new-admin-token",
    "spoke": "spoke --config spoke.toml --check",
    "simulate": "simulate --hub http://127.0.0.1:1",
}
_FILES = {
    "disk": "content " * 512,
    "password": "secret",
    "profiles.toml": '[profiles.all]\nsources = "disk"\neach = "none*"\nprune = true\n'
    'keep.last = 1\n[profiles.least]\nsources = "disk"',
    "policies.toml": '[[policy]]\nname = "a"\nrepository = "main"\nschedule = "0 2 * * *"',
    "jobs.toml": '[[job]]\nkind = "backup"\nvolume = "db"',
    "spoke.toml": 'hub = "http://127.0.0.1:1"\nstate = "state"\nname = "a"\n'
    '[repositories.main]\nlocation = "repo"\npassword-file = "password"',
}
_ENVIRONMENT = {
    "BLOCKHAUL_REPOSITORY": "repo",
    "BLOCKHAUL_HUB": "http://127.0.0.1:1",
    "BLOCKHAUL_HUB_TOKEN": "token",
    "BLOCKHAUL_DEBUG": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def surface():
    lines = {}
    for name, command in COMMANDS.items():
        if any("--json" in flag.names for flag in command.flags):
            lines[name] = f"{name} {command.example}".replace("s3://", "")
            lines |= {key: line for key, line in _LINES.items() if f"{key} ".startswith(f"{name} ")}
    lines[_ERROR] = _LINES[_ERROR]
    documents = {name: [] for name in lines}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, content in _FILES.items():
            Path(name).write_text(content)
            Path(name).chmod(0o600)
        for depth in _DEPTHS:
            with _answering(depth), patch.dict(os.environ, _ENVIRONMENT):
                for name, line in lines.items():
                    documents[name] += [_printed(name, each.split()) for each in line.split(";")]
    found = {}
    for name, each in documents.items():
        if (types := add_shape(found, name, each)) != {"object"}:
            found[f"{name} gives"] = {".": Entry(frozenset(types))}
    return found


@functools.cache
def _records():
    """The hub's, which `of_hub` records by their names."""
    replies = {route.reply for route in ROUTES if route.reply}
    kinds = {kind for reply in replies for kind in typing.get_args(reply) or [reply]}
    return {
        kind.__name__: json.loads(msgspec.json.encode([specimen(kind, each) for each in _DEPTHS]))
        for kind in kinds
    }


def _printed(name, words):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        main([*words, "--json"])
    document = json.loads(out.getvalue())
    is_failure = isinstance(document, dict) and document.keys() == {"error", "status"}
    assert is_failure == (name == _ERROR), (words, document)
    return document


def add_shape(found, path, values):
    """Returns the types of `values`, and adds a heading for the objects among them."""
    if types := {name for name, specimens in _records().items() if specimens == values}:
        return types
    if objects := [each for each in values if isinstance(each, dict)]:
        keys = dict.fromkeys(key for each in objects for key in each)
        is_map = list(keys) == ["*"]
        entries = {} if is_map else found.setdefault(f"{path} gives", {})
        for key in keys:
            inner = [each[key] for each in objects if key in each]
            inside = frozenset(add_shape(found, f"{path}.{key}", inner))
            entries[key] = Entry(inside, optional=len(inner) < len(objects))
        types.add(f"map[{'|'.join(sorted(entries['*'].types))}]" if is_map else "object")
    if lists := [each for each in values if isinstance(each, list)]:
        inside = add_shape(found, f"{path}[]", [item for each in lists for item in each])
        types.add(f"list[{'|'.join(sorted(inside))}]")
    return types.union(*(_plain(each) for each in values if not isinstance(each, dict | list)))


def _plain(value):
    if not isinstance(value, str):
        return [{bool: "boolean", int: "integer", float: "number"}.get(type(value), "null")]
    if value.startswith("'"):
        return value.split("|")
    return ["time" if re.match(r"\d{4}-\d\d-\d\dT", value) else "string"]


class _Specimens:
    """In place of a `Repository` or an `OldRepository`."""

    def __init__(self, kind, depth):
        self._kind, self._depth = kind, depth

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __getattr__(self, name):
        if isinstance(member := getattr(self._kind, name), property):
            return returned_by(member.fget, self._depth)
        if name == "disk":
            return lambda *_, **__: contextlib.nullcontext(*returned_by(member, self._depth))
        return lambda *_, **__: returned_by(member, self._depth)


@contextlib.contextmanager
def _answering(depth):
    def reply(_, name, *__, **___):
        kind = next(route.reply for route in ROUTES if route.name == name)
        return kind and specimen(kind, depth)

    rates = dict.fromkeys(RATES, 2000.5 if depth else None)
    limits = limits_of(Budget(cpus=1.5, limits=Limits(**rates)))
    simulated = SimpleNamespace(
        submit=AsyncMock(),
        settle=AsyncMock(return_value=specimen(Tally, depth)),
        ledger=SimpleNamespace(mishaps=Counter()),
    )
    opening = Mock(return_value=_Specimens(Repository, depth))
    maybe = specimen(str | None, depth)
    replaced = {
        "api.Repository.open": opening,
        "api.Repository.create": opening,
        "cli.commands.export.time": Mock(**{"sleep.side_effect": KeyboardInterrupt}),
        "cli.commands.export.signal": Mock(),
        "cli.commands.import_.OldRepository": Mock(return_value=_Specimens(OldRepository, depth)),
        "cli.commands.limit.ask_all": Mock(return_value=[Running(1, "*", limits, maybe)]),
        "cli.commands.repositories.find_repositories": Mock(return_value=["*"]),
        "cli.commands.simulate.simulation": Mock(return_value=contextlib.nullcontext(simulated)),
        "fleet.hub.opening.new_admin_token": Mock(return_value="*"),
        "fleet.hub.server.serve": lambda settings, announce: announce("*", maybe),
        "fleet.spoke.real.RealEngine.discover": AsyncMock(return_value=specimen(Inventory, depth)),
        "gateway.processes.serve": lambda settings, announce: announce(specimen(Endpoints, depth)),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch("socket.socket.connect", side_effect=AssertionError))
        for name, replacement in replaced.items():
            stack.enter_context(patch(f"blockhaul.{name}", replacement))
        stack.enter_context(
            patch.multiple(HubClient, call=reply, pages=lambda *given: iter([reply(*given)]))
        )
        yield
