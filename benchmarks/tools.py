"""The commands and settings of each tool. README.md gives the reasons for them."""

import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from benchmarks import minio
from benchmarks.files import KIB, MIB, allocated, files_under
from benchmarks.measure import HERE, Command, Finished, Sample

PASSWORD = "benchmark"
BLOCKHAUL = Path(sys.executable).with_name("blockhaul")


@dataclass(frozen=True)
class Site:
    """Where one trial keeps its repository, and the home directory of its tool."""

    root: Path
    server: minio.Minio | None = None
    port: int = 0  # the server's, or that of a relay in front of it

    @property
    def repository(self) -> Path:
        """On S3 this is the server's data directory."""
        return self.root / "repository"

    @property
    def home(self) -> Path:
        return self.root / "home"

    @property
    def restored(self) -> Path:
        return self.root / "restored"

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def env(self, **extra: str) -> dict[str, str]:
        env = {"HOME": str(self.home), **extra}
        if self.server:
            env["AWS_ENDPOINT_URL"] = f"http://{self.address}"
            env["AWS_ACCESS_KEY_ID"] = minio.ACCESS_KEY
            env["AWS_SECRET_ACCESS_KEY"] = self.server.secret_key
            env["AWS_DEFAULT_REGION"] = minio.REGION
        return env

    def stored(self) -> int:
        if self.server:
            return self.server.stored()
        return sum(file.stat().st_size for file in files_under(self.repository))

    def requests(self) -> int | None:
        return self.server.requests() if self.server else None


@dataclass(frozen=True)
class Backup:
    """What a restore needs to know of the backup before it."""

    file_name: str
    sparse: bool
    output: str

    @classmethod
    def of(cls, source: Path, output: str) -> "Backup":
        return cls(source.name, allocated(source) < source.stat().st_size, output)


class Tool:
    name: ClassVar[str]

    @property
    def label(self) -> str:
        return self.name

    def installed(self) -> bool:
        return shutil.which(self.name) is not None

    def version(self) -> Command | None:
        return Command([self.name, "--version"])

    def init(self, site: Site) -> list[Command]:
        return []

    def backup(self, site: Site, source: Path, number: int) -> Command:
        """`number` counts the backups of this source from 0."""
        raise NotImplementedError

    def restore(self, site: Site, backup: Backup) -> Command:
        """Restores the newest backup to `site.restored / backup.file_name`."""
        raise NotImplementedError

    def sample(self, finished: Finished) -> Sample:
        return finished.sample


@dataclass(frozen=True)
class Blockhaul(Tool):
    name = "blockhaul"
    block_size: int | None = None

    @property
    def label(self) -> str:
        return f"blockhaul {self.block_size // KIB}K" if self.block_size else self.name

    def installed(self) -> bool:
        return BLOCKHAUL.exists()

    def version(self) -> Command:
        code = "import blockhaul; print('blockhaul', blockhaul.__version__)"
        return Command([sys.executable, "-c", code])

    def command(self, site: Site, *arguments: str | Path) -> Command:
        location = f"s3://{minio.BUCKET}/repository" if site.server else site.repository
        env = site.env(BLOCKHAUL_PASSWORD=PASSWORD, BLOCKHAUL_CACHE_DIR=str(site.home / "cache"))
        return Command([BLOCKHAUL, "-r", location, *arguments], env)

    def init(self, site: Site) -> list[Command]:
        options = ["--block-size", f"{self.block_size // KIB}K"] if self.block_size else []
        return [self.command(site, "init", *options)]

    def backup(self, site: Site, source: Path, number: int) -> Command:
        return self.command(site, "backup", source, "--name", source.name, "--json")

    def restore(self, site: Site, backup: Backup) -> Command:
        snapshot = json.loads(backup.output)["snapshot"]
        return self.command(site, "restore", snapshot, site.restored / backup.file_name, "--json")


class Floor(Tool):
    name = "floor"

    def installed(self) -> bool:
        return True

    def version(self) -> None:
        return None

    def backup(self, site: Site, source: Path, number: int) -> Command:
        return Command([sys.executable, "-m", "benchmarks.floor", source, site.repository])


class Restic(Tool):
    name = "restic"

    def version(self) -> Command:
        return Command(["restic", "version"])

    def _command(self, site: Site, *arguments: str | Path) -> Command:
        location = f"s3:http://{site.address}/{minio.BUCKET}" if site.server else site.repository
        env = site.env(RESTIC_PASSWORD=PASSWORD)
        return Command(["restic", "--quiet", "-r", location, *arguments], env)

    def init(self, site: Site) -> list[Command]:
        return [self._command(site, "init")]

    def backup(self, site: Site, source: Path, number: int) -> Command:
        options = ["--pack-size", "64", "--no-extra-verify"]
        return replace(self._command(site, "backup", *options, source.name), cwd=source.parent)

    def restore(self, site: Site, backup: Backup) -> Command:
        options = ["--sparse"] if backup.sparse else []
        return self._command(site, "restore", "latest", "--target", site.restored, *options)


@dataclass(frozen=True)
class Borg(Tool):
    name = "borg"
    chunk_size: int = 4 * MIB

    @property
    def label(self) -> str:
        return f"borg {self.chunk_size // KIB}K"

    def _command(self, site: Site, cwd: Path, *arguments: str | Path) -> Command:
        env = site.env(BORG_PASSPHRASE=PASSWORD, BORG_REPO=str(site.repository))
        return Command(["borg", *arguments], env, cwd)

    def init(self, site: Site) -> list[Command]:
        return [self._command(site, site.root, "init", "--encryption", "repokey")]

    def backup(self, site: Site, source: Path, number: int) -> Command:
        options = ["--json", "--sparse", "--compression", "lz4"]
        options += ["--chunker-params", f"fixed,{self.chunk_size}"]
        return self._command(site, source.parent, "create", *options, f"::{number}", source.name)

    def restore(self, site: Site, backup: Backup) -> Command:
        archive = json.loads(backup.output)["archive"]["name"]
        options = ["--sparse"] if backup.sparse else []
        return self._command(site, site.restored, "extract", *options, f"::{archive}")


class Kopia(Tool):
    """Written from Kopia's command-line reference, and not yet run."""

    name = "kopia"

    def version(self) -> Command:
        return Command(["kopia", "--version"], {"KOPIA_CHECK_FOR_UPDATES": "false"})

    def _command(self, site: Site, *arguments: str | Path) -> Command:
        env = site.env(KOPIA_PASSWORD=PASSWORD, KOPIA_CHECK_FOR_UPDATES="false")
        return Command(["kopia", *arguments], env)

    def init(self, site: Site) -> list[Command]:
        store = ["filesystem", f"--path={site.repository}"]
        if site.server:  # the keys come from the environment
            store = ["s3", f"--bucket={minio.BUCKET}", f"--endpoint={site.address}"]
            store += [f"--region={minio.REGION}", "--disable-tls"]
        # By default a file of up to 2 GiB is read by one thread.
        policy = ["--compression=zstd-fastest", "--parallel-upload-above-size-mib=256"]
        return [
            self._command(site, "repository", "create", *store, "--no-check-for-updates"),
            self._command(site, "policy", "set", "--global", *policy),
        ]

    def backup(self, site: Site, source: Path, number: int) -> Command:
        return self._command(site, "snapshot", "create", "--json", source)

    def restore(self, site: Site, backup: Backup) -> Command:
        snapshot, target = json.loads(backup.output)["id"], site.restored / backup.file_name
        options = ["--write-sparse-files"] if backup.sparse else []
        return self._command(site, "restore", *options, snapshot, target)


@dataclass(frozen=True)
class Cinder(Tool):
    name = "cinder"
    python: str | None
    compression: str

    @property
    def label(self) -> str:
        return f"cinder {self.compression}"

    def installed(self) -> bool:
        return self.python is not None

    def version(self) -> Command:
        code = "import importlib.metadata as m; print('cinder', m.version('cinder'))"
        return Command([str(self.python), "-c", code])

    def _command(self, site: Site, *arguments: str | Path) -> Command:
        # The posix driver's own default is 2 GB in one object. Use the S3 driver's.
        store = ["--posix", site.repository, "--object-size", str(50 * MIB)]
        if site.server:
            store = ["--endpoint", f"http://{site.address}", "--bucket", minio.BUCKET]
        options = ["--state", site.home / "cinder", "--compression", self.compression, *store]
        script = [str(self.python), "-I", HERE / "cinder_baseline.py"]
        return Command([*script, *arguments, *options], site.env())

    def backup(self, site: Site, source: Path, number: int) -> Command:
        return self._command(site, "backup", source, *(["--incremental"] if number else []))

    def restore(self, site: Site, backup: Backup) -> Command:
        return self._command(site, "restore", site.restored / backup.file_name)

    def sample(self, finished: Finished) -> Sample:
        """The driver's call alone: as a service, Cinder does not start up for each backup."""
        call = json.loads(finished.output.splitlines()[-1])
        wall = call["seconds"] + finished.flush_seconds
        return Sample(wall, call["cpu_seconds"], finished.sample.memory)
