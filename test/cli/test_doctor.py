import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from phys_mamba_ros.cli import installation_checks


def test_doctor_succeeds_without_ros(cli, monkeypatch):
    monkeypatch.delenv("ROS_DISTRO", raising=False)
    result = cli("doctor")
    assert result.returncode == 0 and "ok      back end" in result.stdout and "fix: source /opt/ros" in result.stdout


def test_doctor_prints_fix_for_each_problem(cli, monkeypatch):
    pytest.importorskip("rclpy")
    monkeypatch.setenv("AMENT_PREFIX_PATH", "/nowhere")
    monkeypatch.setenv("FASTRTPS_DEFAULT_PROFILES_FILE", "/nowhere/profile.xml")
    monkeypatch.delenv("RMW_IMPLEMENTATION", raising=False)
    result = cli("doctor")
    assert result.returncode == 1 and "export AMENT_PREFIX_PATH" in result.stdout and "unset FASTRTPS" in result.stdout


def test_check_dds_reads_discovery_range_per_distribution():
    settings = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DOMAIN_ID": "7"}
    assert "domain 7, discovery on this computer only" in next(installation_checks.check_dds(settings)).message
    assert (
        "discovery on the network" in next(installation_checks.check_dds(settings | {"ROS_DISTRO": "humble"})).message
    )


def test_driver_profile_uses_only_shared_memory_with_local_discovery(cli, tmp_path, monkeypatch):
    pytest.importorskip("rclpy")
    monkeypatch.delenv("RMW_IMPLEMENTATION", raising=False)
    cli("doctor", "--profile", tmp_path / "camera.xml")
    transports = ElementTree.parse(tmp_path / "camera.xml").findall(".//{*}userTransports/*")
    assert [transport.text for transport in transports] == ["large_shm"]
    assert "exists" in cli("doctor", "--profile", tmp_path / "camera.xml").stderr


def test_get_import_error_reports_broken_module(tmp_path, monkeypatch):
    (tmp_path / "other_python.py").write_text("import _missing_extension")
    monkeypatch.syspath_prepend(tmp_path)
    assert "_missing_extension" in installation_checks._get_import_error("other_python")


@pytest.mark.parametrize(
    ("command", "status", "expected_text"),
    [
        ("doctor", 0, "note    PyTorch: it cannot be imported"),
        ("export x.onnx", 1, "error: this needs PyTorch: in the package's directory"),
        ("bench --size 8x8 --seconds 0", 0, "numba+onnxruntime"),
    ],
)
def test_command_without_torch_succeeds_or_prints_install_hint(tmp_path, command, status, expected_text):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    arguments = [sys.executable, "-m", "phys_mamba_ros", *command.split()]
    result = subprocess.run(
        arguments, cwd=tmp_path, env=os.environ | {"ROS_DISTRO": ""}, capture_output=True, text=True
    )
    assert (
        result.returncode == status
        and expected_text in result.stdout + result.stderr
        and "Traceback" not in result.stderr
    )
