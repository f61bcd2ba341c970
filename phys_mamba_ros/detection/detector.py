"""`Detector`: object detection on RGB frames, through ultralytics."""

import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..kernels import jit
from ..restoration.restorer import Restorer
from ..runtime.devices import resolve_device
from ..utils import defaults
from ..utils.errors import PhysMambaError, format_error
from .onnx_backend import use_onnxruntime

DEFAULT_DETECTOR_PATH = Path(__file__).parents[1] / "weights" / "yolov8n_uodd.pt"
# The values of `train-detector --images` that involve no restorer: raw frames, augmentations and baselines.
UNRESTORED_IMAGE_TYPES = {"raw", "recoloured", "simulated", "grey_world", "clahe", "balanced_clahe"}
_STRIDE = 32


class Detections(NamedTuple):
    """The objects in one frame, by descending confidence.

    Attributes:
        corners: (n, 4) left, top, right and bottom, in the frame's pixels.
        scores: (n,) confidences, from 0 to 1.
        names: The n class names.
    """

    corners: NDArray[np.float64]
    scores: NDArray[np.float64]
    names: list[str]


def load_ultralytics() -> Any:
    """Import and return ultralytics, with its analytics, automatic installs and logging turned off."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("ULTRALYTICS_SAFE_LOAD", "true")  # A weights file then runs no code.
    thread_count = cv2.getNumThreads()
    open_image = Image.open
    try:
        import ultralytics
        from ultralytics.utils import SAFE_LOAD, downloads, events, torch_utils  # noqa: F401
    except ImportError as error:
        hint = "in the package's directory, pip install '.[detect]'"
        raise PhysMambaError(f"detection needs ultralytics 8.4.190 or later: {hint}") from error
    downloads.attempt_download_asset = lambda file, **_: str(file)  # It fetches any weights whose name it knows.
    events.events.enabled = False  # In case the program imported it first.
    Image.open = open_image  # Its replacement imports a HEIF library when a file is damaged.
    # It would set the whole process's thread counts.
    cv2.setNumThreads(thread_count)
    torch_utils.NUM_THREADS = torch.get_num_threads()
    return ultralytics


def _resolve_model_path(model: str | Path | None) -> Path:
    return Path(model).expanduser().absolute() if model and model != "shipped" else DEFAULT_DETECTOR_PATH


def load_yolo_model(model: str | Path | None) -> Any:
    """Load an ultralytics `YOLO` from a file, or the included one for None or "shipped". Nothing is downloaded."""
    path = _resolve_model_path(model)
    if not path.exists():
        raise PhysMambaError(f"model {model or path}: no such file")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise PhysMambaError(f"model {path}: a YAML file holds no weights")
    yolo = load_ultralytics().YOLO
    try:
        loaded = yolo(str(path))
        if loaded.names and loaded.task in ("detect", "segment", "pose"):
            return loaded
    except Exception as error:  # Each format's loader has its own types.
        raise PhysMambaError(f"model {path}: ultralytics cannot load it ({format_error(error):.200})") from error
    raise PhysMambaError(f"model {path}: its task is {loaded.task}, which gives no upright boxes")


def _load_embedded_restorer(yolo: Any, device: str) -> Restorer | None:
    """Load the restorer checkpoint that `train-detector` embeds in a detector's file, if there is one."""
    checkpoint_bytes = (yolo.ckpt or {}).get("restorer")
    if checkpoint_bytes is None:
        return None
    with TemporaryDirectory() as directory:
        path = Path(directory, "restorer")
        checkpoint_bytes.numpy().tofile(path)
        try:
            return Restorer(path, device)
        except PhysMambaError as error:
            raise PhysMambaError(str(error).replace(str(path), f"of the restorer in {yolo.ckpt_path}")) from error


def _is_yolov8(network: Any) -> bool:
    layers = {type(layer).__name__ for layer in network.model}
    return "C2f" in layers and layers <= {"Conv", "C2f", "SPPF", "Upsample", "Concat", "Detect"} and not network.end2end


class Detector:
    """Detects objects in RGB frames.

    Weights from `train-detector` may embed a restorer, which then preprocesses each frame. Set `restorer` to None to
    disable it. `threshold`, `iou` and `image_size` may also be set after construction.

    Args:
        model: The path of any ultralytics weights, or None for the included ones.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threshold: The minimum confidence of a detection, from 0 to 1.
        iou: The IoU threshold of non-maximum suppression, from 0 to 1.
        image_size: The longest side of the network's input, in pixels; 0 is the training size.

    Raises:
        PhysMambaError: If ultralytics is missing, `model` cannot be loaded, or a setting is out of range.

    Example:
        >>> detector = Detector(threshold=0.25)
        >>> corners, scores, names = detector.detect(np.zeros((480, 640, 3), np.uint8))
    """

    threshold = defaults.BoundedNumber(1)
    iou = defaults.BoundedNumber(1)

    def __init__(
        self,
        model: str | Path | None = None,
        device: str = defaults.DEVICE,
        threshold: float = defaults.THRESHOLD,
        iou: float = defaults.IOU,
        image_size: int = defaults.IMAGE_SIZE,
    ) -> None:
        self.device = resolve_device(device)
        self.threshold = threshold
        self.iou = iou
        self._model_path = _resolve_model_path(model)
        self._model = load_yolo_model(model)
        self.classes: list[str] = list(self._model.names.values())
        self.trained_on: str | None = (self._model.ckpt or {}).get("trained_on")  # As `train-detector` records it.
        self.restorer = _load_embedded_restorer(self._model, self.device)
        if self.restorer:
            self.restorer.warm_up()
        self._run_predictor(
            np.zeros((_STRIDE, _STRIDE, 3), np.uint8)
        )  # An exported model reports its size only after a run.
        self._trained_size = max(self._model.predictor.imgsz)
        backend = self._model.predictor.model
        self._has_fixed_size = hasattr(backend, "imgsz") and not getattr(backend, "dynamic", False)
        self.image_size = image_size
        # Other architectures stay in PyTorch, since a traced graph of theirs may hold for one size alone.
        if self.device == "cpu" and backend.format == "pt" and _is_yolov8(backend.model):
            use_onnxruntime(self._model.predictor)

    def __reduce__(self) -> tuple[Any, ...]:
        """The predictor holds a lock and an ONNX Runtime session, so unpickling loads the model's file again."""
        state = {name: value for name, value in vars(self).items() if name != "_model"}
        return type(self), (self._model_path, self.device), state

    @property
    def prefers_raw(self) -> bool:
        """True unless the weights record training on restored frames and hold no restorer of their own.

        Restoration can more than halve the mAP of a detector that was not trained on it.
        """
        # Each entry is METHOD or AUGMENTATION+METHOD. A look may have any name, so the other names are listed.
        methods = {entry.rpartition("+")[2] for entry in (self.trained_on or "raw").split(",")}
        return self.restorer is not None or methods <= UNRESTORED_IMAGE_TYPES

    @property
    def image_size(self) -> int:
        """The longest side of the network's input, in pixels. It is rounded up to a multiple of 32."""
        return self._image_size

    @image_size.setter
    def image_size(self, side: int) -> None:
        side = round_up_to_stride(defaults.validate_range("image_size", side, defaults.MAX_IMAGE_SIZE))
        if self._has_fixed_size and side not in (0, self._trained_size):
            raise PhysMambaError(f"image_size is {side}; this model was exported for {self._trained_size} pixels only")
        self._image_size = side or self._trained_size

    def _run_predictor(self, bgr: NDArray[np.uint8], **size: int) -> Any:
        return self._model.predict(bgr, conf=self.threshold, iou=self.iou, device=self.device, verbose=False, **size)[0]

    def detect(self, rgb: NDArray[np.uint8]) -> Detections:
        """Detect the objects in one frame.

        Args:
            rgb: (H, W, 3) uint8 RGB.

        Returns:
            The detections, in the pixels of `rgb`.

        Raises:
            PhysMambaError: If `rgb` has another type, shape or dtype, or is too large.
        """
        if not isinstance(rgb, np.ndarray):
            raise PhysMambaError(f"rgb has type {type(rgb).__name__}; expected a NumPy array")
        if rgb.shape[2:] != (3,):
            raise PhysMambaError(f"rgb has shape {rgb.shape}; expected (height, width, 3)")
        if rgb.dtype != np.uint8:
            raise PhysMambaError(f"rgb has dtype {rgb.dtype}; expected uint8")
        height, width = rgb.shape[:2]
        defaults.validate_frame_size(width, height, defaults.MAX_PHOTO_SIZE)
        scale = self.image_size / max(height, width)
        if scale < 1:
            rgb = resize_for_detector(rgb, scale)
        if self.restorer:
            with jit.run_single_threaded():  # The frame is small, and the network needs the cores next.
                rgb = self.restorer.restore(rgb)
        size = {} if self._has_fixed_size else {"imgsz": self.image_size}
        result = self._run_predictor(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), **size)
        rows = result.boxes.data.cpu().numpy().astype(np.float64)
        corners = rows[:, :4] * np.tile([width / rgb.shape[1], height / rgb.shape[0]], 2)
        return Detections(corners, rows[:, 4], [result.names[int(index)] for index in rows[:, 5]])


def round_up_to_stride(side: float) -> int:
    """Round `side` up to a multiple of YOLO's stride."""
    return _STRIDE * math.ceil(side / _STRIDE)


def resize_for_detector(rgb: NDArray[np.uint8], scale: float) -> NDArray[np.uint8]:
    """Resize as ultralytics does, but before the conversion to BGR, which is slower on a 4K frame."""
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    return np.asarray(cv2.resize(rgb, size, interpolation=cv2.INTER_LINEAR))
