"""Constants that every back end of the denoising kernels shares. Intensities are in 8-bit levels."""

import math

BLOCK = 16  # Side of a block in pixels. Each block has one set of thresholds and one motion vector.
HALF_BLOCK = BLOCK // 2
HALF_PLANE_COUNT = 4  # Luma, B - Y, R - Y, and the weight that the running average had.
RED_WEIGHT, GREEN_WEIGHT, BLUE_WEIGHT = 0.299, 0.587, 0.114  # BT.601 luma. Chroma is B - Y and R - Y.

# Motion estimation. Distances are in pixels of the pyramid level.
MAX_FINEST_SIDE = 400  # Pyramid levels with a longer shorter side are not searched, which bounds the cost.
MAX_COARSEST_SIDE = 40  # The pyramid ends when its shorter side is at most this.
WINDOW = 16  # Side of the matching window, which is centred on a cell of HALF_BLOCK pixels.
NEIGHBOR_OFFSETS = (-2, 0), (2, 0), (0, -2), (0, 2)  # Cells whose parents' vectors are candidates.
MIN_CANDIDATE_DISTANCE = 0.75  # A candidate closer than this to the predicted vector is not tried.
PREDICTION_BIAS = 0.9  # Scales the predicted vector's cost, so that noise does not select another candidate.
COARSE_ITERATIONS = 3  # Lucas-Kanade steps on each level but the finest, which takes one.
MAX_STEP = 1.5
OUTLIER_VARIANCE = 9.0  # Pixels whose squared residual and gradient exceed this, such as particles, lose weight.
DAMPING = 0.02  # Times the residual variance, added to the diagonal of the normal equations.
MIN_DAMPING = 1e-3
SMOOTHING_DISTANCE = 0.25  # A neighbouring vector at this distance has half its weight in the smoothed field.
MIN_VARIANCE = 0.05

# Temporal filter.
# The average's greatest weight is this linear function of its last one. It is near that of a plain mean at first.
FIRST_HISTORY_WEIGHT = 0.5
HISTORY_GROWTH = 0.48
MIN_AREA_THRESHOLD = 0.5
CHROMA_ERROR_WEIGHT = 0.15
MAX_OVERHANG = 0.25  # A pixel that was further outside the last frame, at half resolution, has no history.
MAX_ERROR = 8  # Of one half-resolution pixel, in units of the squared threshold.
CONFIDENCE_SLOPE = 1.375  # Confidence is this times (1 - error / threshold^2), clamped to [0, 1].
CUBIC_COEFFICIENT = -0.75  # Of the bicubic kernel, as in PyTorch and OpenCV.

# Spatial filter.
DILATIONS = 1, 3  # Two 3x3 means at half resolution, which together span 18 pixels.
NOISE_REDUCTION = 0.5  # A spatial limit is multiplied by 1 - this times the average's weight.
LIMIT_SLOPE = 1 / 4  # A spatial limit falls by this much for each level of detail, so strong edges are unchanged.
EPSILON = 1e-6

# Marine snow. A spot with more chroma than this fraction of its luma, or a brighter one, may be a laser dot.
MAX_SNOW_CHROMA = 0.45
MAX_SNOW_LUMA = 240


def get_block_counts(height: int, width: int) -> tuple[int, int]:
    """Return the rows and columns of blocks that cover a frame. The column count is even."""
    return -(-height // BLOCK), 2 * -(-width // (2 * BLOCK))


def get_motion_decimation(half_height: int, half_width: int) -> int:
    """Return how many times half-resolution luma is halved again before its motion is estimated."""
    return max(0, math.ceil(math.log2(min(half_height, half_width) / MAX_FINEST_SIDE)))


def get_snow_ring(half_height: int, half_width: int) -> tuple[int, int, list[tuple[int, int]]]:
    """Return the ring's radius, half the side of the square inside it, and its offsets, in half-resolution pixels."""
    radius = 3 + 2 * min(get_motion_decimation(half_height, half_width), 2)
    steps = range(-radius, radius + 1)
    return radius, int(0.75 * radius), [(i, j) for i in steps for j in steps if round(math.hypot(i, j)) == radius]
