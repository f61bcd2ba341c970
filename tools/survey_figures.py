#!/usr/bin/env python3
"""Measures the lock, colour calibration and range, for docs/benchmarks.md.

usage: tools/survey_figures.py [--stills DIR] [--video FILE] [--turbid DIR] [--charts DIR] [--flsea DIR]

The simulated figures need no data. Each option adds the figures of one data set.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from phys_mamba_ros import PhysMambaError, Restorer, calibrate
from phys_mamba_ros.calibration.chart_detection import iter_patch_layouts
from phys_mamba_ros.calibration.color_chart import REFERENCE_PATCH_COLORS, compute_chart_error
from phys_mamba_ros.calibration.color_matrix import ChartNotFoundError
from phys_mamba_ros.evaluation.metrics import keypoints
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.evaluation.metrics.stability import compute_overlap_shift
from phys_mamba_ros.io.image import depth_maps, image_io
from phys_mamba_ros.io.image.image_io import Pixels
from phys_mamba_ros.io.sources import open_source
from phys_mamba_ros.utils.cielab import compute_mean_cie76, to_lab
from phys_mamba_training.simulation import seabed
from phys_mamba_training.simulation.camera_model import CameraModel, apply_color_matrix, to_linear
from phys_mamba_training.simulation.simulator import simulate_underwater_image
from phys_mamba_training.simulation.water_optics import WaterModel, propagate_light

Rows = Iterator[dict[str, Any]]  # One for each image or dive.
RESTORER = Restorer(device="cpu")
SIDE = 128


def print_summary(title: str, rows: Rows) -> None:
    table = list(rows)
    print(f"{title} ({len(table)}): mean, median")
    for name in table[0]:
        values = [row[name] for row in table]
        print(f"  {name:32}{np.mean(values):8.2f}{np.median(values):8.2f}", flush=True)


def limit_size(rgb: Pixels, longest: int = 640) -> Pixels:
    scale = min(1, longest / max(rgb.shape[:2]))
    return cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def compute_blurred_difference(first: Pixels, second: Pixels) -> float:
    """CIE76 after a blur, so that noise does not count."""
    return compute_mean_cie76(*(to_lab(cv2.blur(each, (9, 9))) for each in (first, second)))


def build_methods(frames: list[Pixels]) -> dict[str, Callable[[Pixels], Pixels]]:
    return {"raw": np.copy, "unlocked": RESTORER.restore, "locked": RESTORER.locked(frames).restore}


@cache
def render_seabed() -> Pixels:
    return next(seabed.render_clip(5 * SIDE, 4 * SIDE, 1, seed=1))[1]


class SimulatedDive:
    """A random water, with at most a moderate haze, and a random camera that looks straight down."""

    def __init__(self, seed: int, lamp_probability: float = 0.22) -> None:
        self.seed = seed
        rng = np.random.default_rng([1, seed])
        water = WaterModel.sample_random(rng, lamp_probability=lamp_probability)
        self.camera = CameraModel.sample_random(rng)
        self.water = replace(
            water, optical_depth=min(water.optical_depth, 1.2), blur_sigma=min(water.blur_sigma, 0.005)
        )
        # Four lanes of nine photos, each of which overlaps the last in its lane by half.
        positions = [(lane * SIDE, step * SIDE // 2) for lane in range(4) for step in range(9)]
        self.scenes = [render_seabed()[top : top + SIDE, left : left + SIDE] for top, left in positions]

    def render_photo(self, scene: Pixels, distance: float | np.ndarray = 1.0) -> Pixels:
        distance = np.broadcast_to(np.float32(distance), scene.shape[:2])
        return simulate_underwater_image(scene, distance, self.water, self.camera, np.random.default_rng(self.seed))

    def render_manual_photos(self) -> list[Pixels]:
        """Each scene, with one white balance and one exposure for all."""
        camera = replace(self.camera, balances_illuminant=True)
        flat = np.ones((SIDE, SIDE), np.float32)
        scenes = (apply_color_matrix(camera.sensor_matrix, to_linear(scene)) for scene in self.scenes)
        lights = [propagate_light(scene, flat, self.water, np.random.default_rng(self.seed)) for scene in scenes]
        gains = np.array([camera.process_radiance(light)[2] for light in lights])
        rng = np.random.default_rng(self.seed)
        cameras = (replace(camera, exposure=camera.exposure * ratio) for ratio in np.median(gains) / gains)
        return [
            each.apply_degradations(each.process_radiance(light)[0], rng)
            for each, light in zip(cameras, lights, strict=True)
        ]


def compute_neighbor_difference(out: list[Pixels]) -> float:
    half = SIDE // 2
    firsts = (index for index in range(len(out)) if index % 9 < 8)
    return float(
        np.mean([compute_blurred_difference(out[index][:, half:], out[index + 1][:, :half]) for index in firsts])
    )


def measure_simulated_lock(lamp_probability: float, manual: bool) -> Rows:
    for dive in (SimulatedDive(seed, lamp_probability) for seed in range(10)):
        frames = dive.render_manual_photos() if manual else list(map(dive.render_photo, dive.scenes))
        yield {
            name: compute_neighbor_difference(list(map(method, frames)))
            for name, method in build_methods(frames).items()
        }


def measure_crops(directory: Path) -> Rows:
    for frame in map(image_io.read_rgb, image_io.find_images(directory)):
        width = int(frame.shape[1] / 1.4)  # As `compute_overlap_shift` cuts them.
        views = [frame[:, :width], frame[:, -width:]]
        yield {
            name: compute_overlap_shift(method, frame)["overlap_shift"] for name, method in build_methods(views).items()
        }


def measure_video(path: Path) -> Rows:
    """Frames that are nine apart, lined up by a homography."""
    with open_source(path) as source:
        frames = [limit_size(image.to_8_bit().rgb, 480) for _, image in islice(source.iter_images(), 0, None, 3)]
    features = [keypoints.detect_keypoints(RESTORER.restore(frame)) for frame in frames]
    size = frames[0].shape[1::-1]
    outputs = {name: list(map(method, frames)) for name, method in build_methods(frames).items()}
    for index, ((first_keypoints, first), (second_keypoints, second)) in enumerate(
        zip(features, features[3:], strict=False)
    ):
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(first, second)
        points = np.array(
            [(first_keypoints[match.queryIdx].pt, second_keypoints[match.trainIdx].pt) for match in matches], "f4"
        )
        warp, inliers = cv2.findHomography(points[:, 0], points[:, 1], cv2.RANSAC, 3)
        if inliers.sum() >= 30:
            shared = cv2.warpPerspective(np.ones_like(frames[0]), warp, size)
            yield {
                name: compute_blurred_difference(
                    cv2.warpPerspective(out[index], warp, size) * shared, out[index + 3] * shared
                )
                / shared.mean()
                for name, out in outputs.items()
            }


def measure_turbid(directory: Path) -> Rows:
    levels = {int(path.stem.lstrip("a")): path for path in directory.glob("*.jpg")}
    clear = limit_size(image_io.read_rgb(levels[1]))
    for frame in (limit_size(image_io.read_rgb(levels[level])) for level in range(4, 19, 2)):
        outputs = {name: method(frame) for name, method in build_methods([frame]).items()}
        reference = keypoints.detect_keypoints(clear)
        row = {f"PSNR, {name}": compute_psnr(out, clear) for name, out in outputs.items()}
        yield row | {
            f"matches, {name}": keypoints.count_correct_matches(keypoints.detect_keypoints(o), reference)
            for name, o in outputs.items()
        }


def measure_charts(directory: Path) -> Rows:
    for path in image_io.find_images(directory):
        try:
            _, before, after = calibrate(RESTORER, image_io.read_rgb(path))
            yield {"before": before, "left out": after}
        except ChartNotFoundError:
            print(f"no chart was found in {path.name}")


def measure_simulated_charts() -> Rows:
    """Calibrated in one photo, and scored in another, over other ground."""
    corners = [28, 40, 100, 40, 100, 88, 28, 88]
    boxes = next(iter_patch_layouts(np.array(corners, "f4").reshape(4, 2)))
    chart = REFERENCE_PATCH_COLORS.reshape(4, 6, 3)
    for dive in map(SimulatedDive, range(20)):
        first, second = (dive.scenes[index].copy() for index in (11, 31))
        first[40:88, 28:100] = second[40:88, 28:100] = chart.repeat(12, 0).repeat(12, 1)
        try:
            result = calibrate(RESTORER, dive.render_photo(first, 0.6), corners)
            card = calibrate(RESTORER, dive.render_photo(first, 0.6), grey_card=boxes[22]).calibration
        except PhysMambaError as error:
            print(f"dive {dive.seed}: {error}")
            continue
        row = {"before": result.before, "left out": result.after}
        for name, calibration in {"none": None, "chart": result.calibration, "grey card": card}.items():
            restorer = Restorer(device="cpu", calibration=calibration)
            for range_factor in (1, 1.5):
                restored = restorer.restore(dive.render_photo(second, 0.6 * range_factor))
                row[f"{range_factor} times as far, {name}"] = compute_chart_error(restored, boxes)
        yield row


def compute_hue_drift(lab: np.ndarray, depth: np.ndarray) -> float:
    """How far the mean a* and b* of each fifth of the pixels, by range, lie from their common mean."""
    known = depth > 0
    bands = np.array([band.mean(0) for band in np.array_split(lab[known][np.argsort(depth[known]), 1:], 5)])
    return float(np.linalg.norm(bands - bands.mean(0), axis=1).mean())


def measure_flsea(directory: Path) -> Rows:
    """The second figure is scored only on a chequerboard of pixels whose range was withheld."""
    for photo_path, file in zip(
        image_io.find_images(directory / "rgb"), image_io.find_images(directory / "depth"), strict=True
    ):
        frame = image_io.read_rgb(photo_path)
        depth = depth_maps.read_depth_map(file)
        is_measured = (np.indices(depth.shape) // 64).sum(0) % 2
        uncompensated, compensated, partly_compensated = (
            to_lab(RESTORER.restore(frame, ranges=each)) for each in (None, depth, depth * is_measured)
        )
        row = {
            "raw": compute_hue_drift(to_lab(frame), depth),
            "without": compute_hue_drift(uncompensated, depth),
            "with": compute_hue_drift(compensated, depth),
        }
        yield row | {
            "in holes, without": compute_hue_drift(uncompensated, depth * (1 - is_measured)),
            "in holes": compute_hue_drift(partly_compensated, depth * (1 - is_measured)),
        }


def measure_simulated_depth() -> Rows:
    """A slope from 0.5 to 2. The drift is that of the error against the true scene."""
    depth = np.geomspace(2, 0.5, SIDE)[:, None].repeat(SIDE, 1)
    for dive in map(SimulatedDive, range(36)):
        scene = dive.scenes[dive.seed]
        frame = dive.render_photo(scene, depth)
        reference = to_lab(scene)
        outputs = {"raw": frame, "without": RESTORER.restore(frame), "with": RESTORER.restore(frame, ranges=depth)}
        yield {name: compute_hue_drift(to_lab(out) - reference, depth) for name, out in outputs.items()}


def measure_simulated_altitude() -> Rows:
    """After a survey at altitudes from 0.65 to 1.55, one photo a second: one place from 0.7 and from 1.4."""
    for dive in map(SimulatedDive, range(20)):
        altitudes = np.exp(np.random.default_rng(dive.seed).uniform(-0.44, 0.44, len(dive.scenes)))
        survey = list(zip(map(dive.render_photo, dive.scenes, altitudes), altitudes, strict=True))
        pair = [(dive.render_photo(dive.scenes[dive.seed], z), z) for z in (0.7, 1.4)]
        row = {"raw": compute_blurred_difference(*(frame for frame, _ in pair))}
        for name, restorer in {"stream": RESTORER, "locked": RESTORER.locked(survey)}.items():
            for use_range in (None, True):
                stream = restorer.stream(0)
                out = [
                    stream.restore(frame, stamp, ranges=use_range and z)
                    for stamp, (frame, z) in enumerate(survey + pair)
                ]
                row[f"{name}, {'with' if use_range else 'without'}"] = compute_blurred_difference(*out[-2:])
        yield row


def main() -> None:
    measures = {
        "stills": measure_crops,
        "video": measure_video,
        "turbid": measure_turbid,
        "charts": measure_charts,
        "flsea": measure_flsea,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    for name in measures:
        parser.add_argument(f"--{name}", type=Path, action="append", default=[])
    for name, paths in vars(parser.parse_args()).items():
        for path in paths:
            print_summary(f"{name}: {path.name}", measures[name](path))
    for lamp, manual in product((False, True), repeat=2):
        print_summary(f"simulated lock, {lamp=}, {manual=}", measure_simulated_lock(lamp, manual))
    print_summary("simulated charts", measure_simulated_charts())
    print_summary("simulated depth images", measure_simulated_depth())
    print_summary("simulated altitude", measure_simulated_altitude())


if __name__ == "__main__":
    main()
