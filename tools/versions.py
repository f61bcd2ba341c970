"""Runs the tests on the oldest or the newest versions that setup.py allows, in an environment of their own.

Arguments that this does not know go to pytest.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from build.util import project_wheel_metadata
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = {"oldest": "python3.10", "newest": "python3.14"}
# The extras to install, and the tests to run with them. The detector needs a later PyTorch, so it has its own oldest.
TEST_RUNS = {
    "oldest": [(["train"], "not detect"), (["train", "detect"], "detect")],
    "newest": [(["train", "detect"], "")],
}
NO_TESTS_SELECTED = 5


def run_uv(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT).returncode:
        sys.exit("those versions could not be installed")


def build_lower_bound_constraints(extras: list[str]) -> list[str]:
    """Return a constraint that pins each requirement to its lower bound. A resolver alone may pick a later one."""
    lower_bounds: dict[str, Version] = {}
    for requirement in map(Requirement, project_wheel_metadata(ROOT, isolated=False).get_all("Requires-Dist") or []):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            bounds = [Version(limit.version) for limit in requirement.specifier if limit.operator == ">="]
            if not bounds:
                sys.exit(f"setup.py gives {requirement.name} no lower bound")
            lower_bounds[requirement.name] = max(*bounds, lower_bounds.get(requirement.name, Version("0")))
    return [f"{name}=={version.base_version}.*" for name, version in lower_bounds.items()]


def install_requirements(venv: Path, end: str, extras: list[str]) -> None:
    """Pin the runtime requirements to the `end` of their ranges, then resolve the test tools against those pins."""
    constraints = venv / "limits.txt"
    pins = venv / "pins.txt"
    constraints.write_text("\n".join(build_lower_bound_constraints(extras)) if end == "oldest" else "")
    pins.unlink(missing_ok=True)
    common = ["--python", str(venv), *(f"--extra={extra}" for extra in extras)]
    resolution = "lowest-direct" if end == "oldest" else "highest"
    run_uv("pip", "compile", *common, "--resolution", resolution, "-c", constraints, "-o", pins, "setup.py")
    run_uv("pip", "install", *common, "--extra=test", "-c", pins, "-r", "setup.py", "--editable", ".")
    print(f"Testing with the versions in {pins}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("end", choices=list(PYTHONS))
    parser.add_argument("--python", help="the interpreter; by default, python3.10 for oldest and python3.14 for newest")
    parser.add_argument("--directory", type=Path, default=ROOT / "runs/versions", help="where the environment goes")
    parser.add_argument("--without-ros", action="store_true", help="leave out ROS, and so the tests of the nodes")
    options, pytest_arguments = parser.parse_known_args()

    venv = options.directory.resolve() / options.end
    run_uv("venv", "--clear", "--seed", "--python", options.python or PYTHONS[options.end], venv)
    failed = False
    for extras, selection in TEST_RUNS[options.end]:
        install_requirements(venv, options.end, extras)
        if not options.without_ros:
            groups = ["--only-group=jazzy", "--only-group=jazzy-build", "--prune=numpy"]
            run_uv("export", "--project=environment", "--frozen", "--no-hashes", *groups, "-o", venv / "ros.txt")
            run_uv("pip", "install", "--python", venv, "--no-deps", "-r", venv / "ros.txt")
            subprocess.run([venv / "bin/python", "tools/ros_environment.py", "wheels"], cwd=ROOT, check=True)
        activated = ["bash", "-c", '. "$1" && exec pytest "${@:2}"', "bash", str(venv / "bin/activate")]
        status = subprocess.run([*activated, "-k", selection, *pytest_arguments], cwd=ROOT).returncode
        failed |= status not in (0, NO_TESTS_SELECTED)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
