"""Simulated photos from a camera that looks straight down, and range messages."""

from dataclasses import replace

import cv2
import numpy as np

from helpers import message_builders
from phys_mamba_ros.calibration.color_chart import REFERENCE_PATCH_COLORS
from phys_mamba_ros.io.ros_messages.image_messages import get_standard_typestore
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE
from phys_mamba_ros.utils.cielab import compute_mean_cie76, to_lab
from phys_mamba_training.simulation import seabed
from phys_mamba_training.simulation.camera_model import CameraModel
from phys_mamba_training.simulation.simulator import simulate_underwater_image

SURVEY_WATER = replace(seabed.DEMO_WATER, optical_depth=0.6, particle_count=0)
CHART_CORNERS = 100, 60, 280, 60, 280, 180, 100, 180  # Of `draw_chart`.


def simulate_photo(ground, ranges=1.0, water=SURVEY_WATER):
    ranges = np.broadcast_to(np.float32(ranges), ground.shape[:2])
    return simulate_underwater_image(ground, ranges, water, CameraModel(), np.random.default_rng(0))


def make_survey_tiles(ground):
    """Return three rows of nine tiles, with 50% overlap along each row."""
    return [ground[top : top + 60, left : left + 64] for top in (0, 60, 120) for left in range(0, 257, 32)]


def compute_color_difference(first, second):
    return compute_mean_cie76(to_lab(first), to_lab(second))


def draw_chart(ground):
    scene = cv2.resize(ground, (400, 240))
    scene[54:186, 94:286] = 20
    for index, color in enumerate(REFERENCE_PATCH_COLORS):
        top = 63 + 30 * (index // 6)
        left = 103 + 30 * (index % 6)
        scene[top : top + 24, left : left + 24] = color
    return scene


def make_range_message(metres, stamp):
    message = message_builders.MESSAGE_TYPES[RANGE_MSGTYPE](
        message_builders.make_header(stamp), 0, 0.1, 0.2, 50.0, metres, 0.0
    )
    return bytes(get_standard_typestore().serialize_cdr(message, RANGE_MSGTYPE))
