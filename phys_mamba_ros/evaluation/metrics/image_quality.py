"""Image quality metrics, on (H, W, 3) uint8 RGB. docs/evaluation.md names the variant of each."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from ...io.image.image_io import Pixels

_BLOCK_SIZE = 10
_MAX_DOUBLED_OPPONENT = 510  # The largest magnitude of 2 (R - G) and R + G - 2 B.
_MAX_EXACT_COUNT = 1 << 24  # OpenCV's histograms are float32, which holds every count up to this.
_MAX_PSNR_DB = 100.0  # For identical images, so that a mean stays finite.


def compute_luma(rgb: Pixels) -> Pixels:
    """Return the (H, W) BT.601 luma, at full range."""
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def compute_psnr(image: Pixels, reference: Pixels) -> float:
    """Compute the peak signal-to-noise ratio in dB, over all channels. Identical images give 100."""
    mse = cv2.norm(image, reference, cv2.NORM_L2SQR) / image.size
    return min(10 * math.log10(255**2 / mse), _MAX_PSNR_DB) if mse else _MAX_PSNR_DB


def _compute_windowed_ssim(
    image: Pixels, reference: Pixels, local_mean: Callable[[Pixels], Pixels], border: int, variance_scale: float
) -> float:
    # Centring keeps the variances accurate in float32.
    x = image.astype(np.float32) - 128
    y = reference.astype(np.float32) - 128
    mean_x = local_mean(x)
    mean_y = local_mean(y)
    variance_sum = local_mean(x * x + y * y) - mean_x * mean_x - mean_y * mean_y
    covariance = local_mean(x * y) - mean_x * mean_y
    mean_x += 128
    mean_y += 128
    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2 / variance_scale
    numerator = (2 * mean_x * mean_y + c1) * (2 * covariance + c2)
    denominator = (mean_x * mean_x + mean_y * mean_y + c1) * (variance_sum + c2)
    scores = numerator / denominator
    interior = scores[border:-border, border:-border]
    return float((interior if interior.size else scores).mean(dtype=np.float64))


def compute_ssim(image: Pixels, reference: Pixels) -> float:
    """Compute SSIM (Wang et al., 2004): an 11x11 Gaussian window, without borders, averaged over channels."""
    return _compute_windowed_ssim(image, reference, lambda values: cv2.GaussianBlur(values, (11, 11), 1.5), 5, 1)


def compute_uniform_ssim(image: Pixels, reference: Pixels) -> float:
    """Compute scikit-image's default SSIM: a uniform 7x7 window, with sample variances."""
    return _compute_windowed_ssim(image, reference, lambda values: cv2.blur(values, (7, 7)), 3, 49 / 48)


def _compute_block_extrema(values: Pixels) -> tuple[Pixels, Pixels]:
    """Return the minimum and the maximum of each channel in each complete 10x10 block."""
    rows, columns = (side // _BLOCK_SIZE for side in values.shape[:2])
    bands = values[: rows * _BLOCK_SIZE, : columns * _BLOCK_SIZE].reshape(rows, _BLOCK_SIZE, -1, 3)
    row_kernel = np.ones((1, _BLOCK_SIZE), np.uint8)  # NumPy is slow to reduce along an axis that is not the outermost.
    minima = cv2.erode(bands.min(1), row_kernel, anchor=(0, 0))
    maxima = cv2.dilate(bands.max(1), row_kernel, anchor=(0, 0))
    return minima[:, ::_BLOCK_SIZE].astype(np.float64), maxima[:, ::_BLOCK_SIZE].astype(np.float64)


def _compute_histogram(values: Pixels, bin_count: int) -> Pixels:
    """Count each integer below `bin_count` in an (H, W) array of uint8 or uint16."""
    rows = max(1, _MAX_EXACT_COUNT // values.shape[1])
    parts = (
        cv2.calcHist([values[top : top + rows]], [0], None, [bin_count], [0, bin_count])
        for top in range(0, len(values), rows)
    )
    return np.array([part.ravel() for part in parts], np.int64).sum(0)


def _compute_trimmed_moments(doubled: Pixels) -> tuple[float, float]:
    """Return the mean of `doubled / 2` without its lowest and highest 10%, and the variance about that mean."""
    bin_count = 2 * _MAX_DOUBLED_OPPONENT + 1
    counts = _compute_histogram((doubled + _MAX_DOUBLED_OPPONENT).view(np.uint16), bin_count)
    values = (np.arange(bin_count) - _MAX_DOUBLED_OPPONENT) / 2
    total = doubled.size
    low = math.ceil(0.1 * total)
    high = total - math.floor(0.1 * total)
    # The reference implementation skips one more value at the low end.
    kept_counts = np.diff(np.cumsum(counts).clip(low + 1, high), prepend=low + 1)
    mean = kept_counts @ values / max(high - low, 1)
    return float(mean), float(counts @ (values - mean) ** 2 / total)


def compute_uiqm(rgb: Pixels) -> float:
    """Compute UIQM (Panetta et al., 2016) as FUnIE-GAN does. A flat frame has no sharpness or contrast."""
    r, g, b = cv2.split(rgb.astype(np.int16))
    rg, rg_variance = _compute_trimmed_moments(2 * (r - g))
    yb, yb_variance = _compute_trimmed_moments(r + g - 2 * b)
    colorfulness = -0.0268 * math.hypot(rg, yb) + 0.1586 * math.sqrt(rg_variance + yb_variance)
    if min(rgb.shape[:2]) < _BLOCK_SIZE:
        return 0.0282 * colorfulness

    dx, dy = (cv2.Sobel(rgb, cv2.CV_32F, *order, borderType=cv2.BORDER_REFLECT) for order in ((1, 0), (0, 1)))
    minima, maxima = _compute_block_extrema(cv2.magnitude(dx, dy) * rgb)
    ratios = np.divide(maxima, minima, out=np.ones_like(maxima), where=minima > 0)
    sharpness = 2 * np.log(ratios).mean((0, 1)) @ [0.299, 0.587, 0.144]  # The reference's 0.144, not 0.114.

    minima, maxima = _compute_block_extrema(rgb)
    minima = minima.min(2)
    maxima = maxima.max(2)
    michelson = np.divide(maxima - minima, maxima + minima, out=np.ones_like(maxima), where=maxima > minima)
    contrast = -(michelson * np.log(michelson)).mean()
    return float(0.0282 * colorfulness + 0.2953 * sharpness + 3.5753 * contrast)


def compute_uciqe(rgb: Pixels) -> float:
    """Compute UCIQE (Yang and Sowmya, 2015) as JOU-UIP's Python code does, on OpenCV's 8-bit Lab."""
    lightness, a, b = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))
    chroma = cv2.magnitude(a.astype(np.float32), b.astype(np.float32))
    saturation = cv2.mean(chroma / cv2.magnitude(chroma, lightness.astype(np.float32)))[0]
    chroma_deviation = math.sqrt(cv2.mean(np.abs(1 - np.square(cv2.mean(chroma)[0] / chroma)))[0])
    cdf = np.cumsum(_compute_histogram(lightness, 256)) / lightness.size
    lightness_range = int(lightness.max()) - int(lightness.min())
    contrast = (np.argmax(cdf >= 0.99) - np.argmax(cdf > 0.01)) / max(lightness_range, 1)
    return float(0.4680 * chroma_deviation + 0.2745 * contrast + 0.2576 * saturation)


def compute_no_reference_metrics(image: Pixels) -> dict[str, float]:
    """Return `uiqm` and `uciqe`."""
    return {"uiqm": compute_uiqm(image), "uciqe": compute_uciqe(image)}


def compute_full_reference_metrics(image: Pixels, reference: Pixels) -> dict[str, float]:
    """Return `psnr`, `psnr_luma` and `ssim`. `reference` has the shape of `image`."""
    return {
        "psnr": compute_psnr(image, reference),
        "psnr_luma": compute_psnr(compute_luma(image), compute_luma(reference)),
        "ssim": compute_ssim(image, reference),
    }
