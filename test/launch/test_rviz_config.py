from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros.nodes.parameters import DETECT_PARAMETERS
from phys_mamba_ros.utils.text import parse_yaml


def test_rviz_config_shows_the_default_topics():
    path = REPOSITORY_ROOT / "config/phys_mamba.rviz"
    displays = parse_yaml(path.read_bytes(), path)["Visualization Manager"]["Displays"]
    assert [display["Topic"]["Value"] for display in displays] == [
        DETECT_PARAMETERS["input_topic"].default,
        DETECT_PARAMETERS["output_topic"].default,
        DETECT_PARAMETERS["detections_topic"].default + "/image",
    ]
