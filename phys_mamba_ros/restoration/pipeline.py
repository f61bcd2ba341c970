"""Restoration pipeline: downsample, predict, post-process, denoise and apply the correction.

The nodes, the commands, evaluation, training's validation and the ONNX export all use it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import arrays
from ..kernels.arrays import Array
from ..kernels.correction import Correction
from ..kernels.denoising.stage import DenoisingState
from ..runtime.base_runtime import NetworkOutputs, Runtime
from ..utils import defaults
from ..utils.errors import PhysMambaError
from .estimate import Estimate, Visibility
from .locked_correction import LockedCorrection
from .mask import ResizedMask, UserMask
from .network_reuse import update_cached_outputs
from .postprocessing import (
    LowResInput,
    build_postprocessing_steps,
    keep_grayscale,
    subsample_pixels,
)
from .range_compensation import RangeGrid, RangeInput, build_range_grid, compute_regression_sums, remove_range_drift
from .refinement import refine_frame
from .smoothing import SmoothingState, smooth_correction

_FRAME_DTYPES = np.dtype(np.uint8), np.dtype(np.uint16)


class DeviceFrame(NamedTuple):
    """A frame on the runtime's device."""

    pixels: Array  # (height, width, 3)
    mask: ResizedMask | None
    original: Array  # The caller's array or tensor, whose shape, type and device the result takes.
    ranges: RangeGrid | None
    denoised: Array | None = None  # Replaces `pixels` when the correction is applied. It may have more bits.
    sharpening: Array | None = None  # See `DenoisingState`.


class CorrectionResult(NamedTuple):
    """The result of `Pipeline.compute_correction`. See `Estimate` for its fields."""

    correction: Correction
    outputs: NetworkOutputs | None  # Before post-processing.
    smoothing_state: SmoothingState | None
    regression_sums: Array | None
    is_finite: Array


class Pipeline:
    """The restoration stages for one look of one network.

    Args:
        runtime: The runtime that executes the network and the kernels.
        look: One of `runtime.config.looks`.
        visibility_from: Returns the pipeline that estimates transmission, if this network's is unsupervised.
        calibration: The result of `Calibration.get_residual_matrix`, or None.
    """

    def __init__(
        self,
        runtime: Runtime,
        look: str,
        visibility_from: Callable[[], "Pipeline"] | None = None,
        calibration: NDArray[np.float32] | None = None,
    ) -> None:
        self.runtime = runtime
        self.look = look
        self._get_visibility_pipeline = visibility_from
        device_calibration = None if calibration is None else runtime.to_device(calibration)
        self.steps = build_postprocessing_steps(runtime.config, look, device_calibration)
        self._compile_functions()

    def _compile_functions(self) -> None:
        self._compiled_correction = self.runtime.compile_function(self.compute_correction)
        self._compiled_locked_correction = self.runtime.compile_function(_compute_locked_correction)
        self._compiled_denoising = self.runtime.compile_function(self.runtime.denoise_frame)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the compiled functions, which may hold CUDA graphs."""
        return vars(self) | {
            "_compiled_correction": None,
            "_compiled_locked_correction": None,
            "_compiled_denoising": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile_functions()

    def restore_frame(
        self,
        rgb: Array,
        strength: float = 1,
        mask: UserMask | None = None,
        out: Array | None = None,
        ranges: RangeInput = None,
        lock: LockedCorrection | None = None,
        denoise: float = 0,
        remove_snow: bool = False,
    ) -> Array:
        """Run every stage on one independent frame. `Stream` makes the same calls, with the previous frame's state."""
        frame = self.upload_frame(rgb, mask, ranges)
        estimate = self.estimate_correction(frame, lock=lock)
        frame, _ = self.denoise_frame(frame, estimate, strength, denoise, remove_snow)
        return self.apply_correction(frame, estimate, strength, out)

    def upload_frame(self, rgb: Array, mask: UserMask | None = None, ranges: RangeInput = None) -> DeviceFrame:
        """Validate an RGB or mono frame, and copy it, its mask and its ranges to the runtime's device."""
        validate_frame(rgb, allow_mono=True)
        range_grid = build_range_grid(ranges, self.runtime.config.view // 2)
        if range_grid:
            range_grid = RangeGrid._make(map(self.runtime.to_device, range_grid))
        resized_mask = mask.get_resized(*rgb.shape[:2], self.runtime) if mask else None
        return DeviceFrame(arrays.expand_mono_frame(self.runtime.to_device(rgb)), resized_mask, rgb, range_grid)

    def downsample_frame(self, frame: DeviceFrame) -> LowResInput:
        """Downsample the frame for the network and the post-processing steps."""
        cell_means = self.runtime.downsample_frame(frame.pixels)
        pixels = subsample_pixels(frame.pixels) if self.look in self.runtime.config.stretched else None
        if frame.mask:
            return LowResInput(frame.mask.fill_masked_cells(cell_means), pixels, frame.mask.valid_mask, frame.ranges)
        return LowResInput(cell_means, pixels, None, frame.ranges)

    def run_network(self, low_res: LowResInput) -> NetworkOutputs:
        """Run the network. The result's `valid_mask` excludes both detected overlays and the user's mask."""
        outputs = self.runtime.run_network(low_res.cell_means, self.runtime.config.looks.index(self.look))
        if low_res.valid_mask is None:
            return outputs
        valid_mask = low_res.valid_mask if outputs.valid_mask is None else low_res.valid_mask * outputs.valid_mask
        return outputs._replace(valid_mask=valid_mask)

    def compute_correction(
        self,
        low_res: LowResInput,
        smoothing_state: SmoothingState | None = None,
        normalized_dt: float | None = None,
        regression_sums: Array | None = None,
    ) -> CorrectionResult:
        """Run the network and post-processing. This is a pure function, which a GPU replays as one CUDA graph."""
        cached = None
        if normalized_dt is not None:
            previous = smoothing_state.cached_outputs if smoothing_state else None
            cached = update_cached_outputs(previous, low_res.cells, normalized_dt, partial(self.run_network, low_res))
        outputs = cached.outputs if cached else self.run_network(low_res)
        low_res = low_res._replace(valid_mask=outputs.valid_mask)
        correction = Correction(outputs.correction)
        for step in self.steps:
            correction = step(correction, low_res)
        correction, regression_sums = _apply_range_compensation(correction, low_res, regression_sums)
        if normalized_dt is not None:
            correction, smoothing_state = smooth_correction(correction, low_res, smoothing_state, normalized_dt)
            smoothing_state = smoothing_state._replace(cached_outputs=cached)
        return CorrectionResult(correction, outputs, smoothing_state, regression_sums, _is_finite(correction))

    def estimate_correction(
        self,
        frame: DeviceFrame,
        smoothing_state: SmoothingState | None = None,
        normalized_dt: float | None = None,
        regression_sums: Array | None = None,
        lock: LockedCorrection | None = None,
    ) -> Estimate:
        """Downsample a frame, and estimate its correction.

        Args:
            frame: The result of `upload_frame`.
            smoothing_state: The previous frame's state, or None.
            normalized_dt: The time since that frame divided by the smoothing time constant, or None for no smoothing.
            regression_sums: The range regression sums of earlier frames, or None.
            lock: A lock, which replaces the network and the smoothing.
        """
        low_res = self.downsample_frame(frame)
        if lock:
            result = self._compiled_locked_correction(low_res, lock, regression_sums)
        else:
            result = self._compiled_correction(low_res, smoothing_state, normalized_dt, regression_sums)
        visibility = partial(self._compute_visibility, low_res, result.outputs)
        return Estimate(result.correction, result.smoothing_state, result.is_finite, visibility, result.regression_sums)

    def denoise_frame(
        self,
        frame: DeviceFrame,
        estimate: Estimate,
        strength: float,
        denoise: float,
        remove_snow: bool,
        state: DenoisingState | None = None,
    ) -> tuple[DeviceFrame, DenoisingState | None]:
        """Return `frame` with its `denoised` pixels, and the state for the next frame of a video.

        The settings are those of `Restorer`. A `strength` of 0 leaves the frame unchanged.
        """
        if not strength:
            return frame, None
        pixels = self.runtime.remove_marine_snow(frame.pixels) if remove_snow else frame.pixels
        if not denoise:
            return frame._replace(denoised=pixels), None
        # Photos have many sizes, so only video frames get a CUDA graph.
        denoise_pixels = self._compiled_denoising if state else self.runtime.denoise_frame
        grid = estimate.correction.scale_strength(strength).grid
        pixels, state = denoise_pixels(pixels, grid, denoise, state, frame.mask.valid_mask if frame.mask else None)
        return frame._replace(denoised=pixels, sharpening=state.sharpening), state

    def apply_correction(
        self, frame: DeviceFrame, estimate: Estimate, strength: float = 1, out: Array | None = None
    ) -> Array:
        """Apply the correction at full resolution. The result has the shape, type and device of `frame.original`.

        Raises:
            PhysMambaError: `out` cannot hold the result.
            FloatingPointError: The network's output is not finite.
        """
        if out is not None:
            _validate_output(out, frame.original)
        is_mono = frame.original.ndim == 2
        correction = estimate.correction.scale_strength(strength)
        grid = (correction if frame.sharpening is None else correction.scale_sharpening(frame.sharpening)).grid
        pixels = frame.pixels if frame.denoised is None else frame.denoised
        restored = self.runtime.apply_correction(pixels, grid, None if is_mono else out, frame.pixels.dtype)
        if self.runtime.config.refinement and strength:
            restored = refine_frame(self.runtime, pixels, restored, strength)
        if frame.mask:
            restored = arrays.copy_where(frame.mask.passthrough_mask, frame.pixels, restored)
        if is_mono:
            restored = arrays.extract_green_channel(restored)
        if arrays.is_tensor(frame.original):
            self.require_finite(estimate)
            return arrays.get_array_namespace(frame.original).as_tensor(restored, device=frame.original.device)
        (restored,) = self.require_finite(estimate, restored)
        if out is None or out is restored:
            return restored
        np.copyto(out, restored)
        return out

    def require_finite(self, estimate: Estimate, *results: Array) -> list[NDArray[Any]]:
        """Synchronise the device, and download `results`. Raise FloatingPointError if `estimate` is not finite."""
        is_finite, *downloaded = self.runtime.to_host(estimate.is_finite, *results)
        if not is_finite:
            raise FloatingPointError("the network's output is not finite")
        return downloaded

    def _compute_visibility(self, low_res: LowResInput, outputs: NetworkOutputs | None) -> Visibility:
        if self._get_visibility_pipeline:
            return self._get_visibility_pipeline()._compute_visibility(low_res, None)
        _, transmission, valid_mask = outputs or self.run_network(low_res)
        if transmission is None:
            return Visibility(None, None)
        weights = [] if valid_mask is None else [valid_mask[0] + 1e-6]
        transmission, *weights = self.runtime.to_host(transmission, *weights)
        if not self.runtime.config.optics:
            return Visibility(transmission, None)
        return Visibility(transmission, float(np.average(transmission[1], weights=weights[0] if weights else None)))


def _is_finite(correction: Correction) -> Array:
    return arrays.get_array_namespace(correction.grid).isfinite(correction.grid).all()


def _apply_range_compensation(
    correction: Correction, low_res: LowResInput, regression_sums: Array | None
) -> tuple[Correction, Array | None]:
    """Remove the drift with range, if the frame has range. Also return `regression_sums` with the frame added."""
    if not low_res.ranges:
        return correction, regression_sums
    frame_sums = compute_regression_sums(correction, low_res.cells, low_res.ranges, low_res.valid_mask)
    regression_sums = frame_sums if regression_sums is None else regression_sums + frame_sums
    return remove_range_drift(correction, low_res.ranges, frame_sums, frame_sums, regression_sums), regression_sums


def _compute_locked_correction(
    low_res: LowResInput, lock: LockedCorrection, regression_sums: Array | None
) -> CorrectionResult:
    """A lock that was fitted with range uses its own regression sums. Any other uses those of earlier frames."""
    cells = low_res.cells
    correction = lock.predict_correction(cells)
    if lock.regression_sums is None:
        correction, regression_sums = _apply_range_compensation(correction, low_res, regression_sums)
    elif low_res.ranges:
        frame_sums = compute_regression_sums(correction, cells, low_res.ranges, low_res.valid_mask)
        survey_sums = lock.regression_sums
        correction = remove_range_drift(correction, low_res.ranges, frame_sums, survey_sums, survey_sums)
    return CorrectionResult(keep_grayscale(correction, low_res), None, None, regression_sums, _is_finite(correction))


def validate_frame(rgb: Any, allow_mono: bool = False) -> None:
    """Raise PhysMambaError unless `rgb` is a uint8 or uint16 array or tensor within the size limit.

    Its shape must be HxWx3 or, with `allow_mono`, HxW.
    """
    if arrays.is_tensor(rgb):
        torch = arrays.get_array_namespace(rgb)
        has_valid_dtype = rgb.dtype in (torch.uint8, torch.uint16)
    else:
        has_valid_dtype = isinstance(rgb, np.ndarray) and rgb.dtype in _FRAME_DTYPES
    if not has_valid_dtype or not (rgb.shape[2:] == (3,) or (allow_mono and rgb.ndim == 2)):
        expected = "HxWx3 or HxW" if allow_mono else "HxWx3"
        actual = f"{rgb.dtype} of shape {tuple(rgb.shape)}" if hasattr(rgb, "dtype") else type(rgb).__name__
        raise PhysMambaError(f"a frame must be an {expected} array of uint8 or uint16, not {actual}")
    defaults.validate_frame_size(rgb.shape[1], rgb.shape[0], defaults.MAX_PHOTO_SIZE)


def _validate_output(out: Any, rgb: Array) -> None:
    if not isinstance(rgb, np.ndarray):
        raise PhysMambaError("out is set, but rgb is a tensor; expected out=None")
    if not isinstance(out, np.ndarray):
        raise PhysMambaError(f"out has type {type(out).__name__}; expected a NumPy array")
    if out.shape != rgb.shape:
        raise PhysMambaError(f"out has shape {out.shape}; expected {rgb.shape}")
    if out.dtype != rgb.dtype:
        raise PhysMambaError(f"out has dtype {out.dtype}; expected {rgb.dtype}")
    if not out.flags.writeable:
        raise PhysMambaError("out is read-only; expected a writable array")
    if not out.flags.carray:
        raise PhysMambaError(f"out has strides {out.strides}; expected an aligned, C-contiguous array")
    if np.may_share_memory(out, rgb):
        raise PhysMambaError("out shares memory with rgb; expected a separate array")
