"""What the wheel and the sdist hold, and what they claim."""

import tarfile
import zipfile
from pathlib import PurePosixPath

import pytest

from blockhaul import __version__
from tests.packaging.installs import PROJECT, PYTHONS, ROOT, uv
from tests.support.archives import extract

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]

NAME = f"blockhaul-{__version__}"


def files_below(folder):
    paths = (
        path.relative_to(ROOT / folder) for path in (ROOT / folder).rglob("*") if path.is_file()
    )
    return {str(path) for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_package_and_what_is_deployed_and_no_more(built):
    with zipfile.ZipFile(built.wheel) as wheel:
        names = set(wheel.namelist())
    described = ["METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"]
    assert built.wheel.name == f"{NAME}-py3-none-any.whl"
    assert names == {
        *(f"blockhaul/{path}" for path in files_below("src/blockhaul")),
        *(f"{NAME}.data/data/share/blockhaul/{path}" for path in files_below("deploy")),
        *(f"{NAME}.dist-info/{name}" for name in described),
    }


def test_the_sdist_holds_the_project_and_nothing_that_a_user_left_in_the_checkout(built, tmp_path):
    with tarfile.open(built.sdist) as sdist:
        names = set(sdist.getnames())
    extract(built.sdist, tmp_path)
    for folder in "benchmarks", "deploy", "docs", "scripts", "src", "tests":
        assert {f"{NAME}/{folder}/{path}" for path in files_below(folder)} <= names
    assert not any(PurePosixPath(name).suffix == ".pyc" for name in names)
    for left in "site.key", "README.md.bak", "repo/src/config":
        (tmp_path / NAME / left).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / NAME / left).write_text("private")
    uv("build", "--sdist", "--out-dir", tmp_path / "again", tmp_path / NAME)
    with tarfile.open(tmp_path / "again" / built.sdist.name) as again:
        assert set(again.getnames()) == names


def test_the_classifiers_begin_with_the_least_python():
    assert PROJECT["requires-python"] == f">={PYTHONS[0]}"


@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
def test_arm_needs_no_compiler_either(python):
    extras = PROJECT["optional-dependencies"].keys() - {"cinder", "fuzz", "lint", "test"}
    resolved = uv(
        *("pip", "compile", ROOT / "pyproject.toml", *(f"--extra={each}" for each in extras)),
        *("--only-binary=:all:", "--python-platform=aarch64-manylinux_2_28"),
        f"--python-version={python}",
    )
    assert "\nblake3==" in resolved
