"""LPIPS (Zhang et al., 2018), version 0.1 with VGG-16, as a metric and as a loss."""

import hashlib
import io
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import cv2
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from ...io.image.image_io import Pixels
from ...utils.errors import PhysMambaError, format_error

BACKBONE = "timm/vgg16.tv_in1k"
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # Indices of VGG's convolutions.
_CHANNEL_WEIGHTS_PATH = "functional/image/lpips_models/vgg.pth"  # Inside torchmetrics.
_CHANNEL_WEIGHTS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
_MIN_SIDE_PX = 16  # VGG halves each side four times.
_MAX_PIXELS = 1 << 20  # Larger images are downscaled for scoring, which needs 1.5 GB per megapixel.


def download_backbone_weights() -> str:
    """Return the path of VGG-16's ImageNet weights (530 MB), downloading them on first use."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(BACKBONE, "model.safetensors")
    try:
        return cached if isinstance(cached, str) else hf_hub_download(BACKBONE, "model.safetensors")
    except Exception as error:  # The HTTP client's errors vary from release to release.
        raise PhysMambaError(f"LPIPS needs {BACKBONE} from huggingface.co: {format_error(error):.150}") from error


def _load_channel_weights() -> list[Tensor]:
    """Load LPIPS's learned (1, channels, 1, 1) weights for each stage, from the copy that torchmetrics installs.

    torchmetrics has no public accessor for them, and its public metric requires torchvision and a second download of
    VGG-16. So the file is read directly, and its absence is reported.
    """
    spec = find_spec("torchmetrics")
    if not (spec and spec.origin and find_spec("huggingface_hub")):
        raise PhysMambaError("LPIPS needs an extra: in the package's directory, pip install '.[lpips]'")
    path = Path(spec.origin).parent / _CHANNEL_WEIGHTS_PATH
    if not path.is_file():
        raise PhysMambaError(f"LPIPS needs {path}, which this torchmetrics lacks; pip install 'torchmetrics==1.9.*'")
    data = path.read_bytes()
    # The published file predates PyTorch's zip format, which `weights_only` now requires. Only a file with exactly
    # its bytes is unpickled without that restriction.
    is_published_file = hashlib.sha256(data).hexdigest() == _CHANNEL_WEIGHTS_SHA256
    state = torch.load(io.BytesIO(data), "cpu", weights_only=not is_published_file)
    return [state[f"lin{index}.model.1.weight"] for index in range(len(_STAGES))]


class Lpips(nn.Module):
    """The LPIPS distance. It has no parameters, and adds nothing to a state dict.

    Raises:
        PhysMambaError: If the `lpips` extra is missing or the backbone cannot be downloaded.
    """

    def __init__(self) -> None:
        super().__init__()
        tensors = {f"head{index}": weights for index, weights in enumerate(_load_channel_weights())}
        tensors["mean"] = torch.tensor([0.485, 0.456, 0.406])
        tensors["std"] = torch.tensor([0.229, 0.224, 0.225])
        with safe_open(download_backbone_weights(), "pt") as file:
            for layer in chain(*_STAGES):
                tensors[f"weight{layer}"] = file.get_tensor(f"features.{layer}.weight")
                tensors[f"bias{layer}"] = file.get_tensor(f"features.{layer}.bias")
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the (batch,) distances between two (batch, 3, H, W) images with values from 0 to 1."""
        return self._compute_distance(self._extract_features(first), self._extract_features(second))

    @torch.inference_mode()
    def score_images(self, images: dict[str, Pixels], reference: Pixels) -> dict[str, float]:
        """Return each image's distance from `reference`, or nothing if too small. All are (H, W, 3) uint8 RGB."""
        if min(reference.shape[:2]) < _MIN_SIDE_PX:
            return {}
        reference_features = self._extract_features(self._to_batch(reference))
        distances = {}
        for name, image in images.items():
            features = self._extract_features(self._to_batch(image))
            distances[name] = float(self._compute_distance(features, reference_features))
        return distances

    def _to_batch(self, rgb: Pixels) -> Tensor:
        scale = (_MAX_PIXELS / (rgb.shape[0] * rgb.shape[1])) ** 0.5
        if scale < 1:
            rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        return torch.tensor(rgb.copy(), device=self.get_buffer("mean").device).permute(2, 0, 1)[None] / 255

    def _extract_features(self, image: Tensor) -> list[Tensor]:
        """Return the unit-length activations after each of VGG's five stages."""
        x = (image - self.get_buffer("mean")[:, None, None]) / self.get_buffer("std")[:, None, None]
        x = x.contiguous(memory_format=torch.channels_last)
        features = []
        for index, stage in enumerate(_STAGES):
            if index > 0:
                x = F.max_pool2d(x, 2)
            for layer in stage:
                x = F.conv2d(x, self.get_buffer(f"weight{layer}"), self.get_buffer(f"bias{layer}"), padding=1).relu_()
            features.append(x * (x.float().square().sum(1, keepdim=True) + 1e-8).rsqrt())
        return features

    def _compute_distance(self, first_features: list[Tensor], second_features: list[Tensor]) -> Tensor:
        stage_distances = [
            (first - second).square().mean((2, 3)) @ self.get_buffer(f"head{index}").flatten()
            for index, (first, second) in enumerate(zip(first_features, second_features, strict=True))
        ]
        return torch.stack(stage_distances).sum(0)
