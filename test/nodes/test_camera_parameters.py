"""Parameters that apply to one camera of a restore node."""

import cv2
import numpy as np
import pytest
from helpers.common import REPOSITORY_ROOT
from helpers.ros_graph import RosGraph, get_parameters, restore_through_node, set_parameter

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.nodes import camera_parameters

CALIBRATION = REPOSITORY_ROOT / "test/stored/calibration_1_shipped.yaml"


def test_each_camera_uses_its_overrides_and_otherwise_the_shared_values(tmp_path, underwater_frame):
    mask = np.full(underwater_frame.shape[:2], 255, np.uint8)
    mask[:40] = 0
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    (tmp_path / "p.yaml").write_text("/**: {ros__parameters: {camera1: {look: vivid, strength: 2}}}")
    arguments = (
        "input_topic:=a/in,b/in,c/in",
        "output_topic:=a/out/image,b/out/image,c/out/image",
        "smoothing:=0",
        "strength:=0.75",
        f"params_file:={tmp_path}/p.yaml",
        "camera1.strength:=0.5",
        f"camera1.mask:={tmp_path}/mask.png",
        f"camera2.calibration:={CALIBRATION}",
    )
    with RosGraph(tmp_path, *arguments) as graph:

        def assert_camera_matches(name, **options):
            actual = restore_through_node(graph, underwater_frame, f"{name}/in", f"{name}/out/image")
            assert np.array_equal(actual, Restorer(**options).restore(underwater_frame))

        assert_camera_matches("a", strength=0.75)
        assert_camera_matches("b", look="vivid", strength=0.5, mask=mask)
        assert_camera_matches("c", strength=0.75, calibration=CALIBRATION)
        assert not set_parameter(graph, "camera0.look", "grim").successful
        assert not set_parameter(graph, "camera0.strength", 3.0).successful
        assert set_parameter(graph, "camera0.strength", 0).successful
        assert set_parameter(graph, "camera1.look", "").successful
        assert set_parameter(graph, "strength", 1.25).successful
        assert_camera_matches("a", strength=0)
        assert_camera_matches("b", strength=0.5, mask=mask)
        assert "no argument" not in graph.log and "no parameter" not in graph.log


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("camera2.look", "camera2.look: no such camera; input_topic has camera0 to camera1"),
        ("camera0.smoothing", "only look, strength, mask, calibration, lock_file can be set for one camera"),
    ],
)
def test_check_camera_parameter_names_rejects_unsupported_override(name, cause):
    with pytest.raises(PhysMambaError, match=cause):
        camera_parameters.check_camera_parameter_names(["camera1.mask", "camera0.exposure", name], camera_count=2)


def test_check_stereo_overrides_rejects_only_what_changes_the_correction():
    settings = {"stereo": True, "camera0.mask": "left.png", "camera1.strength": 0.5}
    camera_parameters.check_stereo_overrides(settings, camera_count=2)
    with pytest.raises(PhysMambaError, match="camera1.look is 'vivid', but stereo cameras share one correction"):
        camera_parameters.check_stereo_overrides(settings | {"camera1.look": "vivid"}, camera_count=2)


def test_lock_file_of_one_camera_sets_only_its_look(tmp_path, underwater_frame):
    locked = Restorer(device="cpu", look="natural").locked([underwater_frame[::-1]])
    locked.write_lock(tmp_path / "site.lock")
    topics = "input_topic:=a/in,b/in", "output_topic:=a/out/image,b/out/image"
    with RosGraph(tmp_path, *topics, "smoothing:=0", f"camera1.lock_file:={tmp_path}/site.lock") as graph:
        assert get_parameters(graph, "look", "camera0.look", "camera1.look") == ["clear", "", "natural"]
        assert set_parameter(graph, "look", "vivid").successful
        for name, restorer in {"a": Restorer(look="vivid"), "b": locked}.items():
            actual = restore_through_node(graph, underwater_frame, f"{name}/in", f"{name}/out/image")
            assert np.array_equal(actual, restorer.restore(underwater_frame))
