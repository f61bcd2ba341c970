import json
import signal

import numpy as np
import pytest
import torch
from helpers import labeled_datasets
from helpers.ros_graph import Image, RosGraph

vision = pytest.importorskip("vision_msgs.msg", reason="vision_msgs is not installed")

from diagnostic_msgs.msg import DiagnosticArray  # noqa: E402
from rclpy.serialization import deserialize_message  # noqa: E402
from rosbags.highlevel import AnyReader  # noqa: E402

from phys_mamba_ros import Detector  # noqa: E402
from phys_mamba_ros.datasets.labels.annotations import LabeledBox  # noqa: E402
from phys_mamba_ros.detection.detector import Detections, load_yolo_model  # noqa: E402
from phys_mamba_ros.evaluation.detection.average_precision import AveragePrecisionAccumulator  # noqa: E402
from phys_mamba_ros.io.ros_messages import image_messages  # noqa: E402
from phys_mamba_ros.model import checkpoint  # noqa: E402


def to_detections(message):
    boxes = [
        (d.bbox.center.position.x, d.bbox.center.position.y, d.bbox.size_x, d.bbox.size_y) for d in message.detections
    ]
    centers, sizes = np.split(np.reshape(boxes, (-1, 4)), 2, 1)
    hypotheses = [detection.results[0].hypothesis for detection in message.detections]
    corners = np.hstack([centers - sizes / 2, centers + sizes / 2])
    return Detections(
        corners,
        np.array([hypothesis.score for hypothesis in hypotheses]),
        [hypothesis.class_id for hypothesis in hypotheses],
    )


def create_frame_sender(graph, rgb):
    publisher = graph.node.create_publisher(Image, "camera/image_raw", 3)
    data = image_messages.encode_raw_image(
        image_messages.ImageFrame(image_messages.FrameHeader(7_000_000_123, "down"), rgb)
    )
    return lambda: publisher.publish(data)


def test_detections_use_restored_frames_and_restoration_survives_detector_failure(tmp_path, labeled_scenes, restorer):
    rgb = labeled_scenes["test"][0][0]
    with RosGraph(tmp_path, "detect:=true", "output_topic:=clear/image", "smoothing:=0") as graph:
        publish_frame = create_frame_sender(graph, rgb)
        restored = graph.collect_messages("clear/image")
        received = graph.collect_messages("detections", vision.Detection2DArray, raw=False)
        annotated = graph.collect_messages("detections/image")
        reports = graph.collect_messages("/diagnostics", DiagnosticArray, raw=False)
        graph.spin_until(
            lambda: received and annotated and any(r.status[0].message == "detecting" for r in reports), publish_frame
        )
        graph.wait_for_log(f"detecting on output_topic ({graph.namespace}/clear/image), because the model")
        graph.wait_for_log(f"publishing detections on {graph.node.resolve_topic_name('detections')}")
        for header in (received[0].header, received[0].detections[0].header):
            assert (header.stamp.sec, header.stamp.nanosec, header.frame_id) == (7, 123, "down")
        track_ids = [detection.id for detection in received[-1].detections]
        assert track_ids and all(track_ids) and len(set(track_ids)) == len(track_ids)
        clear = restorer.restore(rgb)
        expected = Detector().detect(clear)
        assert to_detections(received[0]).names == expected.names
        assert np.allclose(to_detections(received[0]).corners, expected.corners, atol=0.1)
        assert (
            0
            < (image_messages.decode_image(annotated[0], image_messages.IMAGE_MSGTYPE).rgb != clear).any(2).mean()
            < 0.3
        )

        graph.find_child_process("detect_node").send_signal(signal.SIGSTOP)
        restored.clear()
        graph.spin_until(lambda: len(restored) >= 20, publish_frame)
        graph.find_child_process("detect_node").kill()
        received.clear()
        graph.spin_until(lambda: received, publish_frame)


def test_replay_detections_match_offline_map(cli, tmp_path, labeled_scenes):
    root = labeled_datasets.write_coco_dataset(tmp_path / "set", labeled_scenes)
    bag = tmp_path / "out.mcap"
    assert cli("evaluate-detection", root, "--json", tmp_path / "offline.json").returncode == 0
    arguments = f"bag:={root}/images/test", "detect:=true", "lockstep:=true", "smoothing:=0", f"record:={bag}"
    with RosGraph(tmp_path, *arguments, file="replay.launch.py") as graph:
        assert graph.process.wait(180) == 0 and "detected on 10 of 10 frames" in graph.log
    with AnyReader([bag]) as reader:
        recorded = [data for connection, _, data in reader.messages() if connection.topic.endswith("/detections")]
    accumulator = AveragePrecisionAccumulator(["seaurchin"])
    for data, (_, boxes) in zip(recorded, labeled_scenes["test"], strict=True):
        message = deserialize_message(bytes(data), vision.Detection2DArray)
        accumulator.add_image([LabeledBox("seaurchin", box[1:]) for box in boxes], to_detections(message))
    offline = json.loads((tmp_path / "offline.json").read_text())
    assert offline["map50"]["restored"] > 0.3
    assert accumulator.compute_map()[0] == pytest.approx(
        [offline[name]["restored"] for name in ("map50", "map50_95")], abs=1e-6
    )


@pytest.mark.parametrize("own_restorer", [False, True])
def test_third_party_model_and_model_with_own_restorer_receive_raw_frames(tmp_path, labeled_scenes, own_restorer):
    rgb = labeled_scenes["test"][0][0]
    restorer = torch.from_numpy(np.fromfile(checkpoint.get_bundled_checkpoint_path("natural"), np.uint8))
    metadata = {"restorer": restorer} if own_restorer else {"trained_on": None}
    model = tmp_path / "custom.pt"
    torch.save(load_yolo_model(None).ckpt | metadata, model)
    with RosGraph(tmp_path, "detect:=true", f"model:={model}") as graph:
        received = graph.collect_messages("detections", vision.Detection2DArray, raw=False)
        graph.spin_until(lambda: received, create_frame_sender(graph, rgb))
        graph.wait_for_log(f"detecting on input_topic ({graph.namespace}/camera/image_raw), because the model")
    assert "leaked" not in graph.log and "failed to terminate" not in graph.log
    expected = Detector(model).detect(rgb)
    assert expected.names and np.allclose(to_detections(received[0]).scores, expected.scores, atol=1e-4)
