"""Classical enhancement baselines. Each takes and returns an (H, W, 3) uint8 RGB image."""

import cv2
import numpy as np

from ..io.image.image_io import Pixels


def apply_gray_world(rgb: Pixels) -> Pixels:
    """Scale each channel so that the image's mean is grey."""
    means = np.maximum(cv2.mean(rgb)[:3], 1)
    return cv2.transform(rgb, np.diag(means.mean() / means))


def apply_clahe(rgb: Pixels) -> Pixels:
    """Apply CLAHE to the L channel of Lab, with a clip limit of 2 and 8x8 tiles."""
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)
    cv2.insertChannel(cv2.createCLAHE(2.0, (8, 8)).apply(cv2.extractChannel(lab, 0)), lab, 0)
    return cv2.cvtColor(lab, cv2.COLOR_Lab2RGB)


def apply_balanced_clahe(rgb: Pixels) -> Pixels:
    """Compensate the red channel from green, then apply grey world and CLAHE."""
    red, green, blue = cv2.split(rgb.astype(np.float32) / 255)
    red += max(cv2.mean(green)[0] - cv2.mean(red)[0], 0) * (1 - red) * green
    compensated = cv2.merge([red, green, blue])
    means = np.array(cv2.mean(compensated)[:3])
    balanced = cv2.transform(compensated, np.diag(255 * means.mean() / np.maximum(means, 1e-3)))
    return apply_clahe(np.minimum(balanced, 255).astype(np.uint8))


BASELINES = {"grey_world": apply_gray_world, "clahe": apply_clahe, "balanced_clahe": apply_balanced_clahe}
