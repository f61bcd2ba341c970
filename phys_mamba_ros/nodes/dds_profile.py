"""Adapts the large-frame Fast DDS profile to the free shared memory and the discovery settings."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

# Fast DDS 2 reads the first name of each pair. Fast DDS 3, from Kilted on, reads the second.
PROFILE_ENV_VARS = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
_WORKING_DIRECTORY_PROFILES = Path("DEFAULT_FASTRTPS_PROFILES.xml"), Path("DEFAULT_FASTDDS_PROFILES.xml")
_FAST_DDS_2_DISTRIBUTIONS = "humble", "iron", "jazzy"
_TRANSPORT_ENV_VARS = (*PROFILE_ENV_VARS, "FASTDDS_BUILTIN_TRANSPORTS")
_XMLNS = "http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles"
_MIN_SEGMENT_BYTES = 1 << 20


def get_profile_env_var(environment: Mapping[str, str]) -> str:
    """Get the name of the profile variable that the sourced distribution reads without a deprecation warning."""
    version_2_name, version_3_name = PROFILE_ENV_VARS
    return version_2_name if environment.get("ROS_DISTRO") in _FAST_DDS_2_DISTRIBUTIONS else version_3_name


def get_free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def has_enough_shared_memory(environment: Mapping[str, str]) -> bool:
    """Whether /dev/shm has room for two more segments. Exhausting it kills the process."""
    profiles = [Path(environment[name]) for name in PROFILE_ENV_VARS if environment.get(name)]
    texts = [path.read_text(errors="replace") for path in (*profiles, *_WORKING_DIRECTORY_PROFILES) if path.is_file()]
    sizes = [int(size) for text in texts for size in re.findall(r"<segment_size>\s*(\d+)", text)]
    return get_free_shared_memory() > 2 * max([_MIN_SEGMENT_BYTES, *sizes])


def is_discovery_local(environment: Mapping[str, str]) -> bool:
    """Whether discovery is limited to localhost."""
    discovery_range = (
        environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") if environment.get("ROS_DISTRO") != "humble" else None
    )
    return environment.get("ROS_LOCALHOST_ONLY") == "1" or (discovery_range or "SUBNET") not in (
        "SUBNET",
        "SYSTEM_DEFAULT",
    )


def find_profile_template(environment: Mapping[str, str]) -> Path | None:
    """Find the bundled profile in the ament prefixes."""
    prefixes = filter(None, environment.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    paths = (Path(prefix, "share/phys_mamba_ros/config/large_frames.xml") for prefix in prefixes)
    return next(filter(Path.exists, paths), None)


def render_profile(template: Path, environment: Mapping[str, str], free_bytes: int) -> bytes | None:
    """Render one node's profile for `free_bytes` of /dev/shm. Returns None if the user has configured DDS."""
    max_segment_bytes = free_bytes // 4  # Leaves room for a second node, and for the camera.
    if any(environment.get(name) for name in _TRANSPORT_ENV_VARS) or any(map(Path.exists, _WORKING_DIRECTORY_PROFILES)):
        return None
    is_fast_dds = "fastrtps" in (environment.get("RMW_IMPLEMENTATION") or "fastrtps")
    if not is_fast_dds or max_segment_bytes < _MIN_SEGMENT_BYTES:
        return None
    ElementTree.register_namespace("", _XMLNS)
    root = ElementTree.parse(template).getroot()
    for size in root.iter(f"{{{_XMLNS}}}segment_size"):
        size.text = str(min(int(size.text or 0), max_segment_bytes))
    # When discovery is limited to localhost, ROS adds a loopback UDP transport. Ours would reach the network.
    if is_discovery_local(environment):
        for transports in root.iter(f"{{{_XMLNS}}}userTransports"):
            transports[:] = [transport for transport in transports if transport.text != "udp"]
    return ElementTree.tostring(root)


def build_profile_environment(environment: Mapping[str, str], directory: Path | None = None) -> dict[str, str]:
    """Write the rendered profile to a temporary file in `directory`, and return the variables that select it."""
    template = find_profile_template(environment)
    profile = render_profile(template, environment, get_free_shared_memory()) if template else None
    if not profile:
        return {}
    with tempfile.NamedTemporaryFile(prefix="phys_mamba_", suffix=".xml", dir=directory, delete=False) as file:
        file.write(profile)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    if not environment.get("ROS_DISTRO"):  # Both names work on any distribution, though Kilted then logs a warning.
        return dict.fromkeys(PROFILE_ENV_VARS, file.name)
    return {get_profile_env_var(environment): file.name}
