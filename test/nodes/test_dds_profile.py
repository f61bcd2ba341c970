import re

import pytest
from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros.nodes.dds_profile import get_profile_env_var, render_profile

TEMPLATE = REPOSITORY_ROOT / "config/large_frames.xml"


@pytest.mark.parametrize(
    ("environment", "expects_udp"),
    [
        ({}, True),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}, True),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, False),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF"}, False),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DISTRO": "humble"}, True),  # Humble ignores it.
        ({"ROS_LOCALHOST_ONLY": "1", "ROS_DISTRO": "humble"}, False),
    ],
)
def test_render_profile_adds_udp_only_for_nonlocal_discovery(environment, expects_udp):
    transports = re.search(
        rb"<userTransports>.*</userTransports>", render_profile(TEMPLATE, environment, 1 << 30), re.S
    )[0]
    assert b"large_shm" in transports and (b"udp" in transports) == expects_udp


@pytest.mark.parametrize(("free_bytes", "expected_bytes"), [(8 << 30, 128 << 20), (64 << 20, 16 << 20)])
def test_render_profile_limits_segment_to_free_shared_memory(free_bytes, expected_bytes):
    assert f"<segment_size>{expected_bytes}<".encode() in render_profile(TEMPLATE, {}, free_bytes)


@pytest.mark.parametrize(
    "environment",
    [
        {"FASTRTPS_DEFAULT_PROFILES_FILE": "x"},
        {"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"},
        {"RMW_IMPLEMENTATION": "rmw_cyclonedds_cpp"},
    ],
)
def test_render_profile_defers_to_user_configuration(environment):
    assert render_profile(TEMPLATE, environment, 1 << 30) is None


@pytest.mark.parametrize(
    ("distribution", "prefix"),
    [("humble", "FASTRTPS"), ("jazzy", "FASTRTPS"), ("kilted", "FASTDDS"), ("lyrical", "FASTDDS")],
)
def test_get_profile_env_var_follows_fast_dds_version(distribution, prefix):
    assert get_profile_env_var({"ROS_DISTRO": distribution}) == f"{prefix}_DEFAULT_PROFILES_FILE"
