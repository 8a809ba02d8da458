"""The TOML file of subsystems and namespaces."""

import re
import uuid
from pathlib import Path

import pytest

from blockhaul.export.nvme import NamespaceEntry, SubsystemEntry, read_layout
from blockhaul.runtime.errors import UsageError
from tests.export.nvme.rig import NQN

SUBSYSTEM = f'[[subsystems]]\nnqn = "{NQN}"\n'
NAMESPACE = '[[subsystems.namespaces]]\nsource = "vm"\n'
ONE = SUBSYSTEM + NAMESPACE


def layout(tmp_path, content):
    path = tmp_path / "nvme.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_layout(path)


def test_namespaces_are_numbered_by_position_unless_they_say(tmp_path):
    given = uuid.uuid4()
    text = f'{ONE}nsid = 9\nblock-size = 4096\nuuid = "{given}"\n{NAMESPACE}writable = true\n'
    namespaces = (
        NamespaceEntry("vm", nsid=9, block_size=4096, uuid=given),
        NamespaceEntry("vm", nsid=2, writable=True),
    )
    assert layout(tmp_path, text) == (SubsystemEntry(NQN, namespaces),)
    assert layout(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == layout(tmp_path, text)


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    text = ONE.replace('"vm"', '"~/a"') + 'overlay = "~/b"\nrestore-to = "~/c"\nmember = "~"'
    expected = NamespaceEntry("/home/me/a", "~", False, "/home/me/b", "/home/me/c", nsid=1)
    assert layout(tmp_path, text)[0].namespaces == (expected,)


def test_the_manuals_example_is_read(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/nvme.md").read_text()
    (example,) = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert [len(each.namespaces) for each in layout(tmp_path, example)] == [2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no subsystem"),
        ("nqn = nqn", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (ONE.encode("utf-16"), "not UTF-8"),
        (b"#" * (1 << 21), "larger than 1 MiB"),
        (ONE.replace("[[subsystems]]", "[subsystems]"), r"each \[\[subsystems\]\] takes"),
        (SUBSYSTEM, "has no namespace"),
        (ONE + ONE, "two subsystems are named"),
        (ONE.replace(NQN, "disks"), "'disks' is not an NQN"),
        (ONE.replace(NQN, "nqn.2014-08.org.nvmexpress.discovery"), "discovery service"),
        (SUBSYSTEM + "hosts = []\n" + NAMESPACE, "has no hosts"),
        (SUBSYSTEM + 'hosts = ["192.0.2.7"]\n' + NAMESPACE, "is not an NQN"),
        (SUBSYSTEM + f'host = ["{NQN}"]\n' + NAMESPACE, "unknown key `host`"),
        (ONE + f'hosts = ["{NQN}"]', r"at subsystems\[0\].namespaces\[0\], .* `hosts`"),
        (ONE + '"\\u001b[2J" = 1', r"unknown key `\\x1b"),
        (ONE + 'writable = "no"', "expected true or false"),
        (ONE + "block_size = 512", "block-size"),
        (ONE + "block-size = 1024", "choose 512 or 4096"),
        (ONE + "nsid = 0", "choose from 1 to 1024"),
        (ONE + "nsid = 2\n" + NAMESPACE, "have the nsid 2"),
        (ONE + f'uuid = "{uuid.UUID(int=0)}"', "uuid of zeros"),
        (SUBSYSTEM + f'{NAMESPACE}uuid = "{uuid.UUID(int=1)}"\n' * 2, "same identifier"),
        (ONE + 'uuid = "7"', "invalid UUID"),
        (ONE.replace('"vm"', '""'), "length >= 1"),
        (ONE.replace('"vm"', '"v\\u0000m"'), "holds a NUL"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"nvme.toml.*{message}"):
        layout(tmp_path, content)


def test_a_missing_file_is_wrong_usage(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_layout(tmp_path / "absent")
