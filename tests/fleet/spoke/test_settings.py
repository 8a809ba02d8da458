"""The spoke's file, and what discovery makes of it."""

import os

import msgspec
import pytest

from blockhaul import Limits, UsageError, VolumeError
from blockhaul.fleet import protocol
from blockhaul.fleet.spoke import discovery, inventory
from blockhaul.fleet.spoke.real import budget_for
from blockhaul.fleet.spoke.settings import read_spoke_file
from tests.fleet.spoke.site import DISKS, HEAD, MAIN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MAIN, "no key `hub`"),
        (HEAD, "no repository"),
        ('hub = "http://hub.invalid"\n' + MAIN, "https://"),
        (HEAD + 'ca-file = "ca.pem"\n' + MAIN, "no TLS"),
        (HEAD + 'proxy = "socks://a:hunter2@proxy"\n' + MAIN, "proxy's address"),
        (HEAD + "jobs = 0\n" + MAIN, "at jobs"),
        (HEAD + 'jobs = 30\nmemory = "256M"\n' + MAIN, "jobs at once"),
        (HEAD + 'limit-upload = "20"\n' + MAIN, "limit-upload: '20' is unclear"),
        (HEAD + 'limits.upload = "20M"\n' + MAIN, "did you mean `limit-"),
        (HEAD + MAIN + DISKS + "exlude = []\n", "did you mean `exclude`"),
        (HEAD + 'stall-after = "0"\n' + MAIN, "stall-after must be"),
        (HEAD + 'metrics-listen = "on"\n' + MAIN, "metrics-listen takes"),
        (HEAD + "metrics-listen = 70000\n" + MAIN, "metrics-listen takes"),
        (HEAD + 'name-prefix = "a\\n"\n' + MAIN, "at name-prefix"),
        (HEAD + MAIN + 'password = "hunter2"\n', "repositories.main, there is an unknown key"),
        (HEAD + MAIN + 'password-file = "p"\n', "repositories.main: give one of"),
        (HEAD + MAIN + 'allow = ["delete"]\n', r"repositories.main.allow\[0\]"),
        (HEAD + MAIN + 's3.region = "x"\n', "is no s3://"),
        (HEAD + MAIN + "[commands]\nfreeze = 1\n", "commands.freeze"),
        (HEAD + MAIN + '[[sources]]\ncommand = "dump"\n', r"sources\[0\]: give either"),
        (HEAD + MAIN + DISKS + 'name = "x"\n', "a name is for one source"),
        (HEAD + MAIN + '[[sources]]\nmatch = "RBD:a/*"\n', "lower case"),
        (HEAD + MAIN + '[[targets]]\nmatch = "a/../*"\n', r"targets\[0\].*\.\."),
    ],
)
def test_a_wrong_file_is_refused_with_the_place(tmp_path, text, words):
    (path := tmp_path / "spoke.toml").write_text(text)
    with pytest.raises(UsageError, match=words) as refusal:
        read_spoke_file(str(path))
    assert str(path) in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_file_as_windows_saves_it_is_the_same_and_one_that_others_can_write_is_refused(site):
    path = site.folder / "spoke.toml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_spoke_file(str(path)) == site.settings
    path.chmod(0o666)
    with pytest.raises(UsageError, match="chmod"):
        read_spoke_file(str(path))


def test_discovery_labels_what_it_finds_and_says_what_it_leaves_out(site):
    disks = site.disk.parent
    (disks / "home").mkdir()
    (disks / "b.tmp").touch()
    (disks / "link").symlink_to(site.disk)
    (disks / os.fsdecode(b"\x80")).touch()
    site.configure(
        DISKS + 'labels = { tier = "gold" }\nskip = ["*.tmp"]\n'
        '[[sources]]\nmatch = "disks/*.img"\nlabels = { tier = "later" }\n'
        '[[sources]]\nmatch = "none/*"\n'
        '[[sources]]\nmatch = "empty/*"\noptional = true\n'
        '[[sources]]\ncommand = "dump --password=hunter2"\nname = "pg"\n'
        '[[sources]]\nmatch = "out"\nname = "pg"\n'
    )
    found = site.discover()
    gold = {"tier": "gold"}
    assert [(each.source, each.name, each.size, each.labels) for each in found.sources] == [
        (f"{site.disk}", f"site:{site.disk}", 40_000, {"kind": "file"} | gold),
        (f"{disks}/home", f"site:{disks}/home", None, {"kind": "directory"} | gold),
        ("command:pg", "site:pg", None, {"kind": "command"}),
    ]
    expected = ["is a link", "not plain UTF-8", "nothing fits", "has its name"]
    assert all(words in problem for words, problem in zip(expected, found.problems, strict=True))
    sent = msgspec.json.encode(found)
    assert msgspec.json.decode(sent, type=protocol.Inventory) == found
    assert b"hunter2" not in sent


@pytest.mark.parametrize(("top", "prefix"), [("", "site:"), ('name-prefix = ""\n', "")])
def test_two_sites_images_of_one_name_get_different_names_by_default(
    site, monkeypatch, top, prefix
):
    monkeypatch.setattr(discovery, "find_sources", lambda pattern, allow_none: ["rbd:vms/ns/db"])
    monkeypatch.setattr(inventory, "source_sizes", lambda locators: [])
    site.configure('[[sources]]\nmatch = "rbd:vms/*/*"\n', top=top)
    (found,) = site.discover().sources
    assert found.name == f"{prefix}rbd:vms/ns/db"
    assert found.labels == {"kind": "rbd", "pool": "vms", "namespace": "ns"}


def test_an_image_keeps_its_last_size_while_its_cluster_is_away(site, monkeypatch):
    answers = [{"rbd:vms/a": 1, "rbd:vms/b": 2}, {"rbd:vms/a": 3}]

    def sizes(locators):
        if list(locators):
            yield from answers.pop(0).items()
        raise VolumeError("the cluster does not answer")

    monkeypatch.setattr(inventory, "source_sizes", sizes)
    site.configure("".join(f'[[sources]]\nmatch = "rbd:vms/{name}"\n' for name in "abc"))
    found = [[each.size for each in site.discover().sources] for _ in range(2)]
    assert found == [[1, 2, None], [3, 2, None]]


def test_an_order_can_lower_the_spokes_limits_and_cannot_raise_them(site):
    site.configure("", top='cpus = 1\nmemory = "1G"\nlimit-upload = "1MiB/s"\n')
    shared = site.settings.budget
    assert budget_for(shared, protocol.Limits()).limits is shared.limits

    greedy = budget_for(shared, protocol.Limits(upload=1e9, cpus=64, memory=1 << 40))
    assert (greedy, greedy.limits) == (shared, Limits(upload=1 << 20, cpus=1))
    assert greedy.limits.outer is shared.limits

    modest = budget_for(shared, protocol.Limits(read=2048, memory=200 << 20))
    assert (modest.total, modest.limits.read, modest.limits.upload) == (200 << 20, 2048, 1 << 20)


def test_a_repository_with_wrong_s3_settings_is_a_problem_and_stops_no_other(site):
    table = '[repositories.far]\nlocation = "s3://bucket"\nkey-file = "key"\n'
    site.configure(table + 's3 = { endpoint = "http://127.0.0.1:1", profile = "none" }\n')
    found = site.discover()
    assert [each.name for each in found.repositories] == ["main"]
    assert found.problems[0].startswith("repositories.far: ")
