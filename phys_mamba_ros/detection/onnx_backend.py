"""Runs a PyTorch detector's network in ONNX Runtime, which is faster than PyTorch on a CPU.

The steps before and after it are in NumPy and OpenCV. After each small operation, PyTorch's threads would spin for
milliseconds on the cores that the network needs.
"""

from copy import deepcopy
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from ..runtime.graphs import create_onnx_session
from ..runtime.tracing import trace_to_onnx
from ..utils import threads

_MAX_NMS_CANDIDATES = 30_000  # For NMS, as in ultralytics.


def _apply_nms(head: NDArray[np.float32], threshold: float, iou: float) -> NDArray[np.float32]:
    """Convert the head's (4 + classes, anchors) output to rows of corners, score and class, by descending score."""
    head = head[:, head[4:].max(0) > threshold]
    size = head[2:4].T
    scores = head[4:].max(0)
    classes = head[4:].argmax(0)
    top_left = head[:2].T - size / 2
    boxes: Any = np.hstack([top_left, size])
    kept_indices = list(cv2.dnn.NMSBoxesBatched(boxes, scores, classes, threshold, iou, top_k=_MAX_NMS_CANDIDATES))
    return np.column_stack([top_left, top_left + size, scores, classes]).astype(np.float32)[kept_indices]


@torch.inference_mode(False)
def use_onnxruntime(predictor: Any) -> None:
    """Switch an ultralytics predictor to ONNX Runtime, for any image size. The predictor must have run once."""
    network = deepcopy(predictor.model.model)
    head = network.model[-1]
    head.export = True
    head.dynamic = True
    head.format = "onnx"
    axes = {"images": {2: "height", 3: "width"}}
    graph = trace_to_onnx(network, {"images": torch.zeros(1, 3, 64, 96)}, ["boxes"], dynamic_axes=axes)
    run_session = create_onnx_session(graph, threads=threads.get_thread_count()).run

    def preprocess_images(images: list[NDArray[np.uint8]]) -> NDArray[np.float32]:
        planes = np.stack(predictor.pre_transform(images))[..., ::-1].transpose(0, 3, 1, 2)
        return np.ascontiguousarray(planes) / np.float32(255)

    def postprocess_output(head: NDArray[np.float32], *images: Any) -> Any:
        rows = _apply_nms(head, predictor.args.conf, predictor.args.iou)[: predictor.args.max_det]
        return predictor.construct_results([torch.from_numpy(rows)], *images)

    predictor.preprocess = preprocess_images
    predictor.postprocess = postprocess_output
    predictor.inference = lambda images: run_session(None, {"images": images})[0][0]
