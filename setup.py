import os
import sys
from glob import glob

from setuptools import find_packages, setup

NAME = "phys_mamba_ros"
TRAINING = "phys_mamba_training"  # `training` is too common a name to install.

# Each requirement that users get has both bounds, which tools/versions.py tests. After a change: `make lock`.
LPIPS = ["huggingface-hub>=0.24,<3", "torchmetrics>=1.0,<2"]
TRAIN = [*LPIPS, "lightning>=2.6,<3", "pydantic>=2.5,<3", "tensorboard>=2.17,<3"]
# The headless build shares our OpenCV; plain `ultralytics` works too.
# Before 2.6, PyTorch cannot load a detector safely.
DETECT = ["lap>=0.5.12,<0.6", "ultralytics-opencv-headless>=8.4.190,<8.5", "torch>=2.6.0rc1,<3"]
TEST = [
    *TRAIN,
    "build",
    "einops",
    "hypothesis",
    "mcap-ros2-support",
    "mypy",
    "pip",
    "playwright",  # It drives the system's Chromium.
    "pre-commit",
    "psutil",
    "pycocotools",
    "pytest",
    "ruff",
    "scikit-image",
    "scipy",
    "setuptools",
    "tifffile",
    "uv",
    "wheel",
]

# A distribution's colcon runs under the system's Python. The commands must run in the environment that is active.
if environment := os.environ.get("VIRTUAL_ENV"):
    sys.executable = os.path.join(environment, "bin", "python3")

setup(
    name=NAME,
    version="0.7.0",
    description="Real-time underwater image restoration for ROS 2, with Phys-Mamba",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[
        *find_packages(include=[NAME, f"{NAME}.*"]),
        TRAINING,
        *(f"{TRAINING}.{name}" for name in find_packages("training")),
    ],
    package_dir={TRAINING: "training"},
    package_data={
        NAME: ["py.typed", "weights/*", "evaluation/reports/templates/*", "streaming/web_viewer.*", "nodes/*.json"],
        f"{TRAINING}.recipes": ["*.yaml"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.py")),
        (f"share/{NAME}/config", glob("config/*")),
        # pip ignores install_scripts, so the executables that ROS looks for are data files.
        (f"lib/{NAME}", glob("resource/*_node")),
    ],
    install_requires=[
        "aiohttp>=3.9,<4",
        "av>=17.1,<20",
        "flatbuffers>=23.5.26",  # Its versions are dates.
        "imagecodecs>=2024.9.22",  # Its versions are dates.
        "jinja2>=3.0.3,<4",
        "lz4>=4,<5",
        "mcap>=1.7,<2",
        "numba>=0.59,<1",
        "numpy>=1.23,<3",
        "onnx>=1.16,<2",
        "onnxruntime>=1.18,<2",
        "opencv-python-headless>=4.8,<6",
        "pillow>=11.1,<14",
        "pillow-heif>=1.8,<2",
        "protobuf>=4.25,<8",
        "rawpy>=0.24,<1",
        "rich>=13,<16",
        "rosbags>=0.11.6,<0.12",
        "ruamel.yaml>=0.18,<0.20",
        "safetensors>=0.4,<1",
        "torch>=2.5.0a0,<3",  # JetPack 6.1's own build is 2.5.0a0.
        "typer>=0.16,<1",
        "zstandard>=0.22,<1",
    ],
    extras_require={"detect": DETECT, "lpips": LPIPS, "train": TRAIN, "mamba": ["mamba-ssm>=2.2,<3"], "test": TEST},
    entry_points={"console_scripts": [f"phys-mamba = {NAME}.cli:main", f"phys-mamba-node = {NAME}.nodes.runner:main"]},
    zip_safe=False,
)
