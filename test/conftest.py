import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.common import REPOSITORY_ROOT

# Set before anything imports rclpy or Triton. Discovery stays on this machine.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = str(20 + os.getpid() % 60)
os.environ.pop("ROS_STATIC_PEERS", None)
os.environ.pop("PHYS_MAMBA_TOKEN", None)  # A developer's token would change the web viewer's access control.
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"

# Importing torch takes seconds, so it is queried only where there is an NVIDIA driver.
_HAS_DRIVER = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/etc/nv_tegra_release")))
if not (_HAS_DRIVER and importlib.import_module("torch").cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def data_directory():
    """Real footage, which cannot be redistributed."""
    directory = Path(os.environ.get("PHYS_MAMBA_DATA", REPOSITORY_ROOT.parent / "shared/data"))
    if not directory.is_dir():
        pytest.skip("the real data sets are not here; set PHYS_MAMBA_DATA")
    return directory


@pytest.fixture(scope="session")
def restorer():
    from phys_mamba_ros import Restorer

    return Restorer(device="cpu")


@pytest.fixture(scope="session")
def clip():
    """24 frames of the rendered seabed: (degraded, reference)."""
    from phys_mamba_training.simulation import seabed

    return list(seabed.render_clip(320, 180, 24))


@pytest.fixture
def underwater_frame(clip):
    return clip[0][0].copy()


@pytest.fixture(scope="session")
def pair_directory(tmp_path_factory, clip):
    """20 pairs of different scenes, in input/ and reference/."""
    from phys_mamba_ros.io.image import image_io

    root = tmp_path_factory.mktemp("pairs")
    for index in range(20):
        top = 30 * (index % 4)
        left = 50 * (index // 4)
        for directory, image in zip(("input", "reference"), clip[0], strict=True):
            image_io.write_photo(
                root / directory / f"{index}.png", image_io.Photo(image[top : top + 72, left : left + 96])
            )
    return root


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run `phys-mamba` in this process, and return its status and output."""
    import logging
    import signal

    from phys_mamba_ros.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["phys-mamba", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit_info:
            main()
        signal.signal(signal.SIGTERM, handler)
        for name in ("phys_mamba_ros", "phys_mamba_training"):
            logging.getLogger(name).handlers.clear()
            logging.getLogger(name).propagate = True
        return subprocess.CompletedProcess(arguments, exit_info.value.code or 0, *capfd.readouterr())

    return run_command


@pytest.fixture(scope="session")
def labeled_scenes(clip):
    """Labelled frames, by split."""
    from helpers.labeled_datasets import render_labeled_scene

    scenes = [render_labeled_scene(clip[0][0], seed) for seed in range(20)]
    return {"train": scenes[:10], "test": scenes[10:]}
