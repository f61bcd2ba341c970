"""The restore node's parameters, service and diagnostics."""

import numpy as np
import pytest
from helpers import message_builders
from helpers.common import compute_mean_abs_error
from helpers.ros_graph import (  # noqa: F401
    camera_fixture,
    exchange_frame,
    get_parameters,
    graph_fixture,
    publish_until_received,
    set_parameter,
    wait_for_status,
)

# isort: split
from rcl_interfaces.srv import DescribeParameters
from std_srvs.srv import SetBool

from phys_mamba_ros import Restorer
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE


def test_look_parameter_reports_default_look(graph):
    assert get_parameters(graph, "look") == ["clear"]


def test_set_parameters_applies_valid_and_rejects_invalid_values(graph, camera, underwater_frame):
    for name, value in (
        ("look", "grim"),
        ("strength", 9.0),
        ("strength", -1),
        ("strength", "x"),
        ("denoise", 3.0),
        ("jpeg_quality", 0),
        ("device", "cpu"),
    ):
        assert not set_parameter(graph, name, value).successful
    assert set_parameter(graph, "look", "vivid").successful and set_parameter(graph, "strength", 2).successful
    restored = exchange_frame(graph, camera, graph.out, underwater_frame)
    assert np.array_equal(restored, Restorer(look="vivid", strength=2).restore(underwater_frame))
    assert set_parameter(graph, "denoise", 0).successful
    restored = exchange_frame(graph, camera, graph.out, underwater_frame)
    assert np.array_equal(restored, Restorer(look="vivid", strength=2, denoise=0).restore(underwater_frame))
    assert set_parameter(graph, "denoise", 1).successful
    (descriptor,) = graph.call_service(
        DescribeParameters, "restore/describe_parameters", names=["strength"]
    ).descriptors
    assert descriptor.description and descriptor.floating_point_range[0].to_value == 2


def test_diagnostics_report_clarity_for_each_look(graph, camera, restorer, underwater_frame):
    def publish_frame():
        exchange_frame(graph, camera, graph.out, underwater_frame)

    for look in ("natural", "clear"):
        assert set_parameter(graph, "look", look).successful
        values = wait_for_status(graph, lambda _, values: "clarity" in values, publish_frame)[1]
        assert float(values["clarity"]) == pytest.approx(restorer.estimate(underwater_frame).clarity, abs=0.002)


def test_disabled_node_republishes_messages_unchanged(graph, camera, underwater_frame):
    assert graph.call_service(SetBool, "restore/enable", data=False).success
    data = publish_until_received(
        graph,
        camera,
        graph.out,
        lambda stamp: message_builders.make_raw_image(underwater_frame, "bgr8", stamp, row_padding=4),
    )
    assert data == message_builders.make_raw_image(
        underwater_frame, "bgr8", image_messages.parse_header(data, IMAGE_MSGTYPE).stamp_s, row_padding=4
    )
    graph.call_service(SetBool, "restore/enable", data=True)
    assert (
        compute_mean_abs_error(
            exchange_frame(graph, camera, graph.out, underwater_frame),
            underwater_frame,
        )
        > 5
    )
