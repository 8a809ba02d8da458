"""The hub gets only what the spoke's file allows, however it spells the rest."""

import os

import pytest

from blockhaul import CancelledError
from blockhaul.fleet.protocol import Backup, Copy, Prune, Restore
from blockhaul.fleet.spoke.engine import JobError
from blockhaul.fleet.spoke.gate import Gate
from blockhaul.fleet.spoke.patterns import Pattern
from tests.fleet.spoke.site import DISKS, OUT


def no_waiting():
    raise CancelledError("it would wait")


def admits(site, target, overwrite=False):
    try:
        with Gate(site.settings, "").target(Restore("main", "s", target, overwrite=overwrite), id):
            return True
    except JobError as error:
        assert not error.retryable  # noqa: PT017
        return False


def other_spellings(folder, allowed):
    """Of the key file, which lies beside the directory `allowed`."""
    inside = f"{folder}/{allowed}"
    os.symlink(folder / "key", f"{inside}/link")
    os.symlink(folder, f"{inside}/up")
    os.mkfifo(f"{inside}/pipe")
    tails = [
        "..",
        "../key",
        "../key/",
        ".",
        "",
        "link",
        "link/",
        "up",
        "up/key",
        "pipe",
        "x/../../key",
    ]
    tails += ["x\0", "x\n", ".hidden", "/x", "./x"]
    return [f"{inside}/{tail}" for tail in tails] + [
        f"{folder}/key",
        f"{inside}-2/x",
        f"/{inside}/x",
        f"{allowed}/x",
        f"qcow2:{inside}/x",
        f"/proc/self/root{inside}/x",
        f"nbd+unix:///x?socket={inside}/x",
        "-",
        "",
    ]


def test_no_spelling_or_link_reaches_another_source(site, repository):
    for source in [*other_spellings(site.folder, "disks"), f"{site.folder}/disks/*", "command:x"]:
        with pytest.raises(JobError):
            site.run(Backup("main", source, f"site:{source}"))
    assert repository.snapshots() == []


def test_no_spelling_or_link_reaches_another_target(site):
    site.configure(OUT + 'overwrite = true\n[[targets]]\nmatch = "out/up*/*"\noverwrite = true\n')
    (site.folder / "key").touch()
    os.link(site.disk, site.out / "hard")
    for target in [*other_spellings(site.folder, "out"), f"{site.out}/hard", f"{site.out}/a/b"]:
        assert not admits(site, target, overwrite=True), target
    assert admits(site, f"{site.out}/new", overwrite=True)
    assert admits(site, f"{site.out}/new/")


@pytest.mark.parametrize(
    ("pattern", "fitting", "others"),
    [
        ("rbd:vms/*", "rbd:vms/db", "rbd:vms/ns/db rbd:vms/db@s rbd:vms2/db RBD:vms/db rbd:vms/"),
        ("rbd:vms/*/*", "rbd:vms/ns/db", "rbd:vms/db rbd:vms//db rbd:vms/../db"),
        ("lvm:vg/r-*", "lvm:vg/r-1", "lvm:vg/root lvm:vg/r-/../root /dev/vg/r-1"),
        ("libvirt:*", "libvirt:db", "libvirt:--all libvirt:a/b libvirt:"),
        ("nbd://h/a?x-timeout=5", "nbd://h/a?x-timeout=5", "nbd://h/aXx-timeout=5 nbd://h/b"),
    ],
)
def test_a_wildcard_stands_for_one_plain_name(pattern, fitting, others):
    parsed = Pattern.parse(pattern, "/")
    assert parsed.fits(fitting)
    assert [each for each in others.split() if parsed.fits(each)] == []


@pytest.mark.parametrize("target", ["out/x", "qcow2:out/x"])
def test_a_relative_target_is_not_blamed_on_the_file(site, target):
    gate = Gate(site.settings, "site:")
    with (
        pytest.raises(JobError, match="relative path"),
        gate.target(Restore("main", "s", target), no_waiting),
    ):
        pass


def test_overwriting_needs_the_files_word(site):
    assert admits(site, f"{site.out}/x")
    assert not admits(site, f"{site.out}/x", overwrite=True)


def test_what_the_file_spells_out_may_be_a_link(site):
    (site.folder / "alias").symlink_to(site.out)
    (site.out / "lv").symlink_to(site.disk)
    site.configure('[[targets]]\nmatch = "alias/*"\n[[targets]]\nmatch = "out/lv"\n')
    assert admits(site, f"{site.folder}/alias/x")
    assert admits(site, f"{site.out}/lv")
    assert not admits(site, f"{site.folder}/alias/lv")
    site.configure(OUT + "follow-links = true\n")
    assert admits(site, f"{site.out}/lv")


def test_a_restore_never_touches_the_spokes_own_files(site):
    patterns = ["*", "*/*", str(site.folder)]
    site.configure("".join(f'[[targets]]\nmatch = "{each}"\n' for each in patterns))
    for own in "spoke.toml", "key", "state", "state/identity.json", "repo", "repo/config", "":
        assert not admits(site, f"{site.folder}/{own}"), own
    assert admits(site, f"{site.folder}/other")


def test_raw_bytes_cannot_be_planted_where_an_image_is_opened(site):
    sources = '[[sources]]\nmatch = "qcow2:out/vm-*/disk"\n'
    site.configure(sources + OUT + '[[targets]]\nmatch = "qcow2:out/*/*"\n')
    assert not admits(site, f"{site.out}/vm-1")
    assert admits(site, f"{site.out}/other")
    assert admits(site, f"qcow2:{site.out}/vm-1/disk")


def test_a_path_is_not_used_while_a_restore_could_put_a_link_in_it(site):
    site.configure('[[sources]]\nmatch = "out/*/*"\n' + OUT)
    gate = Gate(site.settings, "site:")
    with gate.target(Restore("main", "s", f"{site.out}/x"), no_waiting):
        with gate.target(Restore("main", "s", f"{site.out}/y"), no_waiting):
            pass
        with (
            pytest.raises(CancelledError),
            gate.source(site.backup_task(site.out / "x/disk"), no_waiting),
        ):
            pass


def test_repositories_commands_and_names_are_the_files(site, repository):
    site.configure(DISKS, main='allow = ["backup"]\n')
    for task, words in [
        (Backup(str(site.folder / "repo"), str(site.disk), f"site:{site.disk}"), "no repository"),
        (site.backup_task(pre_command=f"touch {site.out}/ran"), "no command"),
        (site.backup_task(post_command=""), "no command"),
        (Backup("main", str(site.disk), "other-site:db"), "are named"),
        (Prune("main"), "allows no prune"),
        (Copy("main", "main"), "allows no copy"),
    ]:
        with pytest.raises(JobError, match=words):
            site.run(task)
    assert (repository.snapshots(), os.listdir(site.out)) == ([], [])
    assert site.discover().kinds == ("backup",)
