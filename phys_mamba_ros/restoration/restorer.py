"""`Restorer`: the user's settings, and a pipeline for each look."""

import logging
from collections.abc import Iterable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.arrays import Array
from ..model import checkpoint
from ..runtime.base_runtime import Runtime
from ..runtime.devices import resolve_device
from ..runtime.runtime_selection import create_runtime
from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.sampling import sample_uniformly
from .color_calibration import Calibration, load_calibration
from .estimate import Estimate
from .lock import MAX_LOCK_SAMPLES, convert_lock_arrays, fit_lock
from .lock_file import LockFile, read_lock_file, write_lock_file
from .locked_correction import LockedCorrection
from .mask import UserMask
from .pipeline import Pipeline
from .postprocessing import LowResInput
from .range_compensation import RangeInput
from .stream import Stream

log = logging.getLogger(__name__)

Frame = NDArray[Any]


class Restorer:
    """Restores underwater frames. Threads may share one, and it can be pickled for another process.

    Args:
        weights: A checkpoint, or None for the shipped ones.
        device: auto, cpu, cuda or cuda:N.
        look: clear, natural or vivid; by default, the first that the weights have. It may be set later.
        strength: From 0 (unchanged) to 2; 1 is as trained. It may be set later.
        backend: auto, plain, numba, triton or mamba_ssm.
        mask: An image file or array, whose black region is ignored and passed through unchanged.
        calibration: A file that `phys-mamba calibrate` wrote, or a `Calibration`. If it was made with the
            shipped weights of an earlier release, those weights are used.
        lock_file: A file that `phys-mamba lock` or `write_lock` wrote. It sets the look, and includes its calibration.
        denoise: The amount of noise reduction, from 0 (off) to 2. It may be set later.
        remove_snow: Whether to remove marine snow, and with it any other small white spot. It may be set later.

    Raises:
        PhysMambaError: An argument is out of range or names an unreadable file, or `calibration` is for other weights.

    Example:
        >>> restorer = Restorer(look="clear")
        >>> restorer.restore(rgb).shape == rgb.shape
        True
    """

    strength = defaults.BoundedNumber(defaults.MAX_STRENGTH)
    denoise = defaults.BoundedNumber(defaults.MAX_DENOISE)

    def __init__(
        self,
        weights: str | Path | None = None,
        device: str = defaults.DEVICE,
        look: str | None = defaults.LOOK,
        strength: float = defaults.STRENGTH,
        *,
        backend: str = defaults.BACKEND,
        mask: str | Path | Frame | None = None,
        calibration: str | Path | Calibration | None = None,
        lock_file: str | Path | None = None,
        denoise: float = defaults.DENOISE,
        remove_snow: bool = defaults.REMOVE_SNOW,
    ) -> None:
        self.device = resolve_device(device)
        self.strength = strength
        self.denoise = denoise
        self.remove_snow = remove_snow
        self._backend = backend
        self.mask = UserMask(mask) if isinstance(mask, np.ndarray) or mask else None
        self._runtimes: dict[Path, Runtime] = {}
        self._pipelines: dict[str, Pipeline] = {}
        self._checkpoint_paths = checkpoint.BUNDLED_CHECKPOINTS
        if weights:
            self._checkpoint_paths = dict.fromkeys(self._get_runtime(Path(weights)).config.looks, Path(weights))
        self.calibration, self._checkpoint_paths = load_calibration(calibration, self._checkpoint_paths)
        self.lock: LockedCorrection | None = None
        self.pipeline: Pipeline
        self._lock_calibration_matrix: list[list[float]] | None = None  # The matrix that `lock` includes.
        self.look = look or ""
        if lock_file:
            self._load_lock(Path(lock_file).expanduser(), look)
        log.info("using the %s back end on %s", self.backend, self.device)

    def restore(self, rgb: Array, out: Frame | None = None, *, ranges: RangeInput = None) -> Array:
        """Restore one frame, independently of any other.

        Args:
            rgb: An HxWx3 RGB or HxW mono frame of up to 134 megapixels: a NumPy array or tensor of uint8 or uint16.
            out: A NumPy array of the same shape and dtype for the result, or None to allocate one.
            ranges: An HxW depth image of any size and unit, registered with the frame, with 0 or NaN in its holes.
                Or one altitude, which has an effect only in a stream or under a lock.

        Returns:
            The restored frame, with the shape and dtype of `rgb`. A tensor is returned on its own device.

        Raises:
            PhysMambaError: An argument has the wrong shape or type.
            FloatingPointError: The network's output is not finite.
        """
        return self.pipeline.restore_frame(
            rgb, self.strength, self.mask, out, ranges, self.lock, self.denoise, self.remove_snow
        )

    def estimate(self, rgb: Array) -> Estimate:
        """Return a frame's correction, transmission and clarity without restoring it. `rgb` is as for `restore`."""
        pipeline = self.pipeline
        estimate = pipeline.estimate_correction(pipeline.upload_frame(rgb, self.mask), lock=self.lock)
        pipeline.require_finite(estimate)
        return estimate

    def stream(self, smoothing: float = defaults.SMOOTHING) -> Stream:
        """Create a `Stream`. `smoothing` is a time constant in seconds; 0 restores each frame independently."""
        return Stream(self, smoothing)

    def locked(self, frames: Iterable[Array | tuple[Array, RangeInput]]) -> "Restorer":
        """Return a copy that is locked to a survey, so that overlapping frames agree in colour.

        Args:
            frames: The survey in order, from one camera: each frame, or each frame with its `ranges`. It may be of any
                length, since only a sample of downsampled frames is kept.

        Raises:
            PhysMambaError: `frames` is empty, or an item has the wrong shape or type.

        Example:
            >>> survey = restorer.locked(photos)
            >>> restored = [survey.restore(photo) for photo in photos]
        """
        pipeline = self.pipeline

        def downsample_item(item: Array | tuple[Array, RangeInput]) -> LowResInput:
            rgb, ranges = item if isinstance(item, tuple) else (item, None)
            return pipeline.downsample_frame(pipeline.upload_frame(rgb, self.mask, ranges))

        locked = copy(self)
        locked.lock = fit_lock(pipeline, sample_uniformly(frames, MAX_LOCK_SAMPLES, downsample_item))
        locked._lock_calibration_matrix = self._get_calibration_matrix()
        return locked

    def write_lock(self, path: str | Path) -> None:
        """Save the lock for `Restorer(lock_file=path)`, replacing any existing file atomically.

        Raises:
            PhysMambaError: The restorer has no lock.

        Example:
            >>> restorer.locked(photos).write_lock("survey.lock")
        """
        if not self.lock:
            raise PhysMambaError("this restorer has no lock to write; call write_lock on the result of locked(frames)")
        lock = convert_lock_arrays(self.lock, lambda array: self.pipeline.runtime.to_host(array)[0])
        write_lock_file(Path(path).expanduser(), LockFile(lock, self.look, self._lock_calibration_matrix))

    def warm_up(self) -> None:
        """Load every look and compile the kernels for uint8 and uint16, so that no live frame waits for either."""
        for pipeline in map(self._get_pipeline, self.looks):
            for dtype in (np.uint8, np.uint16):
                frame = pipeline.upload_frame(np.zeros((96, 128, 3), dtype), self.mask)  # Two pyramid levels.
                smoothing_state = None
                denoising_state = None
                for denoise in (1.0, 1.0, 0.0):  # Without and with each state, and with every live setting.
                    estimate = pipeline.estimate_correction(frame, smoothing_state, 1.0)
                    denoised, denoising_state = pipeline.denoise_frame(
                        frame, estimate, 1, denoise, not denoise, denoising_state
                    )
                    pipeline.apply_correction(denoised, estimate)
                    smoothing_state = estimate.smoothing_state

    @property
    def looks(self) -> tuple[str, ...]:
        """The looks that these weights were trained for. The first is the default."""
        return tuple(self._checkpoint_paths)

    @property
    def weights(self) -> dict[str, Path]:
        """The checkpoint of each look."""
        return dict(self._checkpoint_paths)

    @property
    def look(self) -> str:
        """The current look: one of `looks`."""
        return self.pipeline.look

    @look.setter
    def look(self, look: str) -> None:
        pipeline = self._get_pipeline(checkpoint.resolve_look(look, self.looks))
        if self.lock and pipeline is not self.pipeline:
            raise PhysMambaError(f"this restorer is locked to the {self.look} look; choose the look before locking")
        self.pipeline = pipeline

    @property
    def backend(self) -> str:
        """The name of the runtime in use, such as `numba+onnxruntime`."""
        return self.pipeline.runtime.name

    def _get_calibration_matrix(self) -> list[list[float]] | None:
        matrix = self.calibration.matrices.get(self.look) if self.calibration else None
        return None if matrix is None else matrix.tolist()

    def _load_lock(self, path: Path, requested_look: str | None) -> None:
        content = read_lock_file(path)
        if requested_look and requested_look != content.look:
            raise PhysMambaError(f"look is {requested_look!r}, but lock_file {path} has the look {content.look!r}")
        self.look = content.look
        if self.calibration and self._get_calibration_matrix() != content.calibration_matrix:
            raise PhysMambaError(
                f"lock_file {path} was not fitted with this calibration; "
                "leave the calibration out, or run `phys-mamba lock --calibration` with it"
            )
        lock_side = len(content.lock.extractor.cell_weights)
        grid_side = self.pipeline.runtime.config.view // 2
        if lock_side != grid_side:
            raise PhysMambaError(
                f"lock_file {path} has a grid side of {lock_side}, but the weights have {grid_side}; "
                "give the weights that it was fitted with"
            )
        self.lock = convert_lock_arrays(content.lock, self.pipeline.runtime.to_device)
        self._lock_calibration_matrix = content.calibration_matrix

    def _get_runtime(self, path: Path) -> Runtime:
        if path not in self._runtimes:
            self._runtimes[path] = create_runtime(checkpoint.read_checkpoint(path), self.device, self._backend)
        return self._runtimes[path]

    def _get_pipeline(self, look: str) -> Pipeline:
        if look not in self._pipelines:
            # Of the shipped weights, only the default look's have a supervised transmission.
            get_default_pipeline = partial(self._get_pipeline, self.looks[0])
            uses_default_checkpoint = self._checkpoint_paths[look] == self._checkpoint_paths[self.looks[0]]
            matrix = self.calibration.get_residual_matrix(look) if self.calibration else None
            runtime = self._get_runtime(self._checkpoint_paths[look])
            self._pipelines[look] = Pipeline(
                runtime, look, None if uses_default_checkpoint else get_default_pipeline, matrix
            )
        return self._pipelines[look]
