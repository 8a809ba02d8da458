"""Repositories that Kopia itself wrote."""

import hashlib
import stat
from pathlib import Path

import pytest

from blockhaul.importers.kopia import open_kopia
from blockhaul.runtime.errors import DamageError, NoRepositoryError, WrongSecretError
from blockhaul.stores.directory import DirectoryStore
from tests.importers.kopia_reading import fail, read_file, walk
from tests.support.archives import extract
from tests.support.stores import MemoryStore

SAMPLES = Path(__file__).parent / "samples" / "kopia"
LEGACY = "legacy-v1"
NAMES = ["default", "zstd", "s2-chacha20", LEGACY, "epochs"]

pytestmark = pytest.mark.slow  # each derives a key from the password


def unpack(name, directory):
    extract(SAMPLES / f"{name}.tar.gz", directory)
    return directory / name / "repo"


def check(store, repo):
    archive = open_kopia(store, lambda: "sample")
    snapshots = archive.snapshots(fail)
    assert len(snapshots) == 2
    for number, snapshot in enumerate(snapshots, 1):
        assert (snapshot.host, snapshot.paths) == ("samplehost", ("/data/tree",))
        assert not snapshot.is_volume
        nodes = dict(walk(archive, archive.root(snapshot)))
        files = {path: node for path, node in nodes.items() if stat.S_ISREG(node.mode)}
        listed = (repo.parent / f"snapshot-{number}.sha256").read_text("utf-8").splitlines()
        assert set(listed) == {
            f"{hashlib.sha256(read_file(archive, node)).hexdigest()}  {path}"
            for path, node in files.items()
        }
        assert nodes["link"].target == b"a/b/c/deep.txt"
        assert nodes["emptydir"].mode == stat.S_IFDIR | 0o1777
        assert nodes["a/tool"].mode == stat.S_IFREG | 0o2755
        assert snapshot.size >= sum(node.size for node in files.values())


def changes(repo):
    return {path: path.stat().st_ctime_ns for path in (repo, *repo.rglob("*"))}


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_reads_to_the_right_bytes_and_is_left_untouched(name, tmp_path):
    repo = unpack(name, tmp_path)
    before = changes(repo)
    check(DirectoryStore(repo), repo)
    assert changes(repo) == before


@pytest.mark.parametrize("name", ["epochs", LEGACY])
def test_a_sample_reads_from_the_flat_layout_of_a_bucket(name, tmp_path):
    repo = unpack(name, tmp_path)
    store = MemoryStore(page_size=7)
    for path in repo.rglob("*.f"):
        store.put("".join(path.relative_to(repo).parts)[:-2], path.read_bytes())
    check(store, repo)


@pytest.mark.parametrize("name", ["zstd", LEGACY])
def test_a_copy_without_the_hidden_file_of_shards_still_reads(name, tmp_path):
    repo = unpack(name, tmp_path)
    (repo / ".shards").unlink()
    check(DirectoryStore(repo), repo)


def test_a_wrong_password_is_named(tmp_path):
    with pytest.raises(WrongSecretError):
        open_kopia(DirectoryStore(unpack("zstd", tmp_path)), lambda: "wr\udcffng")


def test_no_password_is_asked_for_where_there_is_no_repository(tmp_path):
    with pytest.raises(NoRepositoryError):
        open_kopia(DirectoryStore(tmp_path / "nothing"), pytest.fail)


@pytest.mark.parametrize("letter", "pqn")
@pytest.mark.parametrize("harm", [lambda data: data[:20], lambda data: data[::-1]])
def test_damaged_blobs_are_named(letter, harm, tmp_path):
    repo = unpack("legacy-v1", tmp_path)
    for path in repo.glob(f"{letter}*/*/*.f"):
        path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(DamageError, match=f"(pack|blob) {letter}"):
        check(DirectoryStore(repo), repo)
