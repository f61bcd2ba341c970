"""The directory tree, and the direction of imports in it."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from helpers.common import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "phys_mamba_ros"
# A subpackage may import only from those after it.
LAYERS = [
    "cli",
    "nodes",
    "streaming",
    "offline",
    "evaluation",
    "calibration",
    "datasets",
    "detection",
    "restoration",
    "runtime",
    "model",
    "io",
    "kernels",
    "utils",
]
# The only subpackage that may import each of these.
ALLOWED_IMPORTERS = {"rclpy": "nodes", "ultralytics": "detection", "phys_mamba_training": "cli"}


def iter_imported_names(path):
    """Yield the absolute dotted name of everything that the file at `path` imports."""
    package = ".".join(path.relative_to(REPOSITORY_ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def list_source_directories(directory):
    return {path.relative_to(directory).parts[0] for path in directory.glob("*/**/*.py")}


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("phys_mamba_ros", set(LAYERS)),
        ("phys_mamba_ros/io", {"bags", "image", "network", "ros_messages", "sources", "video"}),
        ("phys_mamba_ros/evaluation", {"detection", "metrics", "reports"}),
        ("training", {"data", "detection", "recipes", "restoration", "simulation"}),
    ],
)
def test_directory_has_expected_subpackages(directory, expected):
    assert list_source_directories(REPOSITORY_ROOT / directory) == expected
    for name in expected:
        assert (REPOSITORY_ROOT / directory / name / "__init__.py").is_file(), name


def test_package_root_holds_only_entry_points():
    assert {path.name for path in PACKAGE_DIRECTORY.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    allowed_layers = LAYERS[LAYERS.index(layer) :]
    for path in (PACKAGE_DIRECTORY / layer).rglob("*.py"):
        for name in iter_imported_names(path):
            package, *modules = name.split(".")
            if package == "phys_mamba_ros":
                assert modules[0] in allowed_layers, (path, name)
            assert ALLOWED_IMPORTERS.get(package, layer) == layer, (path, name)


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for directory in (PACKAGE_DIRECTORY, REPOSITORY_ROOT / "training")
        for path in directory.rglob("*.py")
    }
    dependencies = {}
    for module, path in paths.items():
        names = {name.replace("phys_mamba_training", "training") for name in iter_imported_names(path)}
        # An imported name is either a module or an attribute of one.
        modules = {name if name in paths else name.rpartition(".")[0] for name in names}
        dependencies[module] = modules & paths.keys()
    assert "phys_mamba_ros.restoration.stream" in dependencies["phys_mamba_ros.restoration.restorer"]
    TopologicalSorter(dependencies).prepare()  # Raises CycleError, which lists the cycle.


def test_only_detection_training_imports_ultralytics():
    for path in (REPOSITORY_ROOT / "training").rglob("*.py"):
        packages = {name.split(".")[0] for name in iter_imported_names(path)}
        assert "rclpy" not in packages, path
        assert "ultralytics" not in packages or path.parent.name == "detection", path


def test_test_directories_mirror_source():
    test_directory = REPOSITORY_ROOT / "test"
    assert list_source_directories(test_directory) <= {*LAYERS, "helpers", "launch", "tools", "training"}
    for path in test_directory.rglob("*.py"):
        is_helper = not path.name.startswith("test_") and path.name != "conftest.py"
        assert is_helper == (path.parent.name == "helpers"), path
