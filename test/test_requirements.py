"""The versions that set-up installs, and the bounds in setup.py."""

import shutil
import subprocess
import sys

import pytest
from build.util import project_wheel_metadata
from helpers.common import REPOSITORY_ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

DATE_VERSIONED_PACKAGES = {"flatbuffers", "imagecodecs"}  # An upper bound on a date says nothing about compatibility.


@pytest.fixture(scope="module")
def declared():
    return [
        Requirement(text) for text in project_wheel_metadata(REPOSITORY_ROOT, isolated=False).get_all("Requires-Dist")
    ]


def filter_by_marker(requirements, **environment):
    return [
        requirement
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate(environment)
    ]


@pytest.mark.parametrize(("python", "numpy_major"), [("3.10", 1), ("3.12", 1), ("3.14", 2)])
def test_lock_file_pins_each_requirement_once_within_its_bounds(declared, python, numpy_major):
    command = [
        sys.executable,
        "-m",
        "uv",
        "export",
        "--project",
        REPOSITORY_ROOT / "environment",
        "--python",
        sys._base_executable,
    ]
    options = ["--quiet", "--frozen", "--all-groups", "--no-hashes", "--no-emit-local", "--no-header", "--no-annotate"]
    lines = subprocess.check_output([*command, *options], text=True).splitlines()
    environment = {"python_version": python, "python_full_version": f"{python}.1"}
    pins = filter_by_marker(map(Requirement, lines), **environment)
    versions = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    assert len(versions) == len(pins)
    assert not any(pin.url for pin in pins)
    assert versions["numpy"].startswith(f"{numpy_major}.")
    for extra in ("test", "detect"):
        for requirement in filter_by_marker(declared, extra=extra, **environment):
            version = versions.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, f"{requirement}: run `make lock`"


def test_setup_names_the_missing_python_in_one_line(tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(REPOSITORY_ROOT / "tools/setup.sh", tmp_path / "tools")
    (tmp_path / ".python-version").write_text("3.99\n")
    environment = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": str(tmp_path), "UV_OFFLINE": "1"}
    result = subprocess.run(["bash", tmp_path / "tools/setup.sh"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "needs Python 3.99" in result.stderr


@pytest.mark.parametrize("extra", ["detect", "lpips", "train", "mamba"])
def test_runtime_requirements_have_both_bounds(declared, extra):
    for requirement in filter_by_marker(declared, extra=extra):
        bounds = {">="} if requirement.name in DATE_VERSIONED_PACKAGES else {">=", "<"}
        assert bounds <= {limit.operator for limit in requirement.specifier}, requirement


@pytest.mark.parametrize(
    ("version", "restores", "detects"),
    [("2.4.1", False, False), ("2.5.0a0+872d972e41.nv24.8", True, False), ("2.6.0rc1", True, True)],
)
def test_jetson_pytorch_builds_are_accepted(declared, version, restores, detects):
    for extra, expected in (("train", restores), ("detect", detects)):
        limits = [
            requirement.specifier
            for requirement in filter_by_marker(declared, extra=extra)
            if requirement.name == "torch"
        ]
        assert all(limit.contains(version, prereleases=True) for limit in limits) == expected
