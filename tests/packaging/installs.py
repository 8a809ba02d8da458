"""blockhaul as its users get it: built, and installed outside the checkout with one extra each.

The oldest Python that the classifiers name gets the wheel, and the newest a git URL. Each must be
on PATH, as `python3.N`.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tests.cli.harness import Outcome
from tests.support.archives import extract
from tests.support.programs import require, unavailable

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [each.split()[-1] for each in PROJECT["classifiers"] if "Python :: 3." in each]

# As it was before a test was isolated from the user's proxies and settings.
_USERS_ENVIRONMENT = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}


def uv(*arguments, check=True):
    command = [sys.executable, "-m", "uv", *map(str, arguments)]
    done = subprocess.run(command, env=_USERS_ENVIRONMENT, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


@dataclass(frozen=True)
class Built:
    sdist: Path
    wheel: Path


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @property
    def package(self):
        (package,) = self.prefix.glob("lib/*/site-packages/blockhaul")
        return package

    def command(self, *arguments, program="blockhaul"):
        return [self.prefix / "bin" / program, *map(str, arguments)]

    def run(self, *arguments, **options):
        command = self.command(*arguments, **options)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return Outcome(done.returncode, done.stdout, done.stderr)

    def ok(self, *arguments, **options):
        outcome = self.run(*arguments, **options)
        assert outcome.status == 0, outcome.err
        return outcome

    def as_our_python(self):
        """A context in which the tests' own helpers start their servers from here."""
        return mock.patch.object(sys, "executable", str(self.prefix / "bin/python"))


class Installer:
    def __init__(self, folder, python, url, *options):
        self._folder, self._python, self._url, self._options = folder, python, url, options
        self._made = {}

    def install(self, extra=""):
        """A dependency that has no wheel fails it."""
        if extra not in self._made:
            prefix = self._folder / (extra or "base")
            uv("venv", "--no-project", "--clear", "--python", self._python, prefix)
            wanted = f"blockhaul[{extra}] @ {self._url}"
            uv("pip", "install", "--python", prefix, "--only-binary=:all:", *self._options, wanted)
            self._made[extra] = Environment(prefix)
            if extra:
                _share_bytecode(self.install().prefix, prefix)
        return self._made[extra]


def _share_bytecode(source, target):
    """It is taken where the files are the same, and saves compiling them in each environment."""
    for cache in source.rglob("__pycache__"):
        if (copy := target / cache.relative_to(source)).parent.exists():
            shutil.copytree(cache, copy, dirs_exist_ok=True)


def _git_url(sdist, folder):
    """Of a repository that holds the work tree's files, committed or not."""
    require("git")
    extract(sdist, folder)
    (top,) = folder.iterdir()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    settings = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in ["init"], ["add", "."], ["commit", "--message=all"]:
        subprocess.run([*git, *words], cwd=top, env=settings, check=True, capture_output=True)
    return f"git+{top.as_uri()}"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The wheel is built from the sdist."""
    uv(
        "build",
        "--python",
        sys.executable,
        "--out-dir",
        out := tmp_path_factory.mktemp("dist"),
        ROOT,
    )
    return Built(*out.glob("*.tar.gz"), *out.glob("*.whl"))


@pytest.fixture(scope="session", params=["oldest Python, wheel", "newest Python, git URL"])
def installer(request, built, tmp_path_factory):
    is_wheel = request.param.endswith("wheel")
    version = PYTHONS[0 if is_wheel else -1]
    if not (python := uv("python", "find", "--no-project", f"{version}+gil", check=False)):
        unavailable(f"python{version} is not on PATH")
    folder = tmp_path_factory.mktemp("installed")
    if is_wheel:
        return Installer(folder, python, built.wheel.as_uri())
    url = _git_url(built.sdist, tmp_path_factory.mktemp("git"))
    return Installer(folder, python, url, "--no-binary=blockhaul")


@pytest.fixture
def install(installer, tmp_path, monkeypatch):
    """Gives the environment of an extra, or of none. Nothing leads from it to the checkout."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("PYTHON")]:
        monkeypatch.delenv(name)
    return installer.install
