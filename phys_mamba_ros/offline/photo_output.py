"""Writes a restored photo or directory of photos, keeping alpha and metadata."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..io.image import image_io
from ..io.sources import RenderFunction, SourceFrame
from ..io.sources.photo_source import PhotoSource
from ..utils.errors import PhysMambaError
from ..utils.files import remove_partial_outputs, write_bytes_atomically
from ..utils.inpainting import fill_transparent_pixels
from ..utils.progress import create_progress_bar
from ..utils.shard import Shard
from .codec_pool import create_codec_pool
from .output_target import OutputTarget, has_recording_suffix
from .resume_state import Marker, ResumeState, compute_input_checksum

log = logging.getLogger(__name__)


@dataclass
class _PhotoTask:
    frame: SourceFrame
    input_path: Path
    output_path: Path
    fingerprint: str = ""
    existing_markers: list[Marker] = field(default_factory=list)

    @property
    def is_up_to_date(self) -> bool:
        return any(marker.fingerprint == self.fingerprint for marker in self.existing_markers)


class PhotoWriter:
    """Writes the photos of `source`.

    Args:
        source: A photo or a directory of photos.
        target: The output file or directory.
        create_renderer: Called once, after the outputs are validated, because it may read the whole source.
        raw_format: The extension, without a dot, for camera RAW files that are written into a directory.
    """

    def __init__(
        self, source: PhotoSource, target: OutputTarget, create_renderer: Callable[[], RenderFunction], raw_format: str
    ) -> None:
        self._source = source
        self._target = target
        self._create_renderer = create_renderer
        self._raw_suffix = "." + raw_format.lower().removeprefix(".")
        if self._raw_suffix not in image_io.IMAGE_FORMATS:
            raise PhysMambaError(f"--raw-format is {raw_format!r}; expected tif, jpg, png, webp or heic")

    def write_file(self) -> None:
        """Write a source that is a single photo."""
        input_path = self._source.path
        output_path = self._target.resolve_file(self._replace_raw_suffix(input_path).name)
        image_io.get_output_format(output_path)
        task = _PhotoTask(next(self._source.iter_frames()), input_path, output_path)
        write_bytes_atomically(output_path, self._render_photo(task, self._create_renderer()))

    def write_directory(self, settings: Mapping[str, object], shard: Shard) -> None:
        """Write the photos of `shard` that are missing or out of date, on several threads.

        A photo that fails is reported to the source, and the others are still written.

        Args:
            settings: Everything other than the input file that affects an output.
            shard: The part of the directory to write.
        """
        tasks = shard.select_items(self._create_tasks())
        state = ResumeState(self._target.path, settings)
        pending_tasks = self._select_pending_tasks(tasks, state)
        remove_partial_outputs(task.output_path for task in tasks)
        if not pending_tasks:
            return
        render = self._create_renderer()

        def run_task(task: _PhotoTask) -> None:
            try:
                contents = self._render_photo(task, render)
            except PhysMambaError as error:
                self._source.report_error(task.frame, error)
                return
            state.add_marker(task.output_path, contents, task.fingerprint, compute_input_checksum(task.input_path))
            write_bytes_atomically(task.output_path, contents)
            for marker in task.existing_markers:
                marker.path.unlink(missing_ok=True)

        with create_codec_pool() as pool, create_progress_bar() as bar:
            list(bar.track(pool.map(run_task, pending_tasks), len(pending_tasks), description="photos"))

    def _render_photo(self, task: _PhotoTask, render: RenderFunction) -> bytes:
        """Return the contents of the output file. Transparent pixels are neither read by the network nor changed."""
        photo = self._source.reader.read_photo(task.input_path)
        visible_rgb = fill_transparent_pixels(photo.rgb, photo.alpha)
        panels = render(visible_rgb, task.frame)
        if photo.alpha is not None:
            if visible_rgb is not photo.rgb:
                panels = [np.where(photo.alpha[..., None] > 0, panel, photo.rgb) for panel in panels]
            photo = replace(photo, alpha=np.tile(photo.alpha, len(panels)))
        return image_io.encode_photo(task.output_path, replace(photo, rgb=image_io.stack_horizontally(panels)))

    def _replace_raw_suffix(self, path: Path) -> Path:
        return path.with_suffix(self._raw_suffix) if image_io.is_camera_raw(path) else path

    def _create_tasks(self) -> list[_PhotoTask]:
        """Return a task for every photo in the directory, in natural order."""
        source = self._source
        if not source.files:
            recording = next(filter(has_recording_suffix, source.other_files), None)
            hint = f"; restore videos and bags one at a time, such as {recording}" if recording else ""
            raise PhysMambaError(f"{source.path}: no photos in it, and it is not a bag{hint}")
        directory = self._target.resolve_directory("a directory of photos")
        if other_files := source.other_files:
            log.info("leaving out %d files that are not photos, such as %s", len(other_files), other_files[0])

        # The comparison ignores case, as the output's file system may.
        name_counts = Counter(str(self._replace_raw_suffix(path)).casefold() for path in source.files)
        real_input_paths = {path.resolve() for path in source.files}
        tasks = []
        for frame, input_path in zip(source.iter_frames(), source.files, strict=True):
            renamed_path = self._replace_raw_suffix(input_path)
            if renamed_path != input_path and name_counts[str(renamed_path).casefold()] > 1:
                renamed_path = input_path.with_name(input_path.name + self._raw_suffix)
                if renamed_path.exists():
                    raise PhysMambaError(f"{input_path} and {renamed_path} would have the same output; rename one")
            output_path = directory / renamed_path.relative_to(source.path)
            if output_path.resolve() in real_input_paths:
                raise PhysMambaError(f"{output_path}: the input links to it, and the input is never written to")
            tasks.append(_PhotoTask(frame, input_path, output_path))
        return tasks

    def _select_pending_tasks(self, tasks: list[_PhotoTask], state: ResumeState) -> list[_PhotoTask]:
        """Return the tasks whose output is missing or out of date. All outputs are validated before any is written."""

        def inspect_output(task: _PhotoTask) -> None:
            task.fingerprint = state.compute_fingerprint(task.input_path)
            task.existing_markers = state.find_markers(task.output_path)
            if not task.existing_markers:
                self._target.check_output_available(task.output_path)
                return
            self._target.check_no_input_overlap(task.output_path)
            if task.is_up_to_date or self._target.force:
                return
            if compute_input_checksum(task.input_path) not in {m.input_checksum for m in task.existing_markers}:
                raise PhysMambaError(
                    f"{task.output_path} exists, and was made from another photo than {task.input_path}; "
                    "choose another output directory, or --force replaces it"
                )

        with create_codec_pool() as pool, create_progress_bar() as bar:
            list(bar.track(pool.map(inspect_output, tasks), len(tasks), description="check"))
        pending_tasks = [task for task in tasks if not task.is_up_to_date]
        if len(pending_tasks) < len(tasks):
            log.info("%d of %d photos are already up to date", len(tasks) - len(pending_tasks), len(tasks))
        if outdated_count := sum(1 for task in pending_tasks if task.existing_markers):
            log.info("replacing %d photos whose input or settings have changed", outdated_count)
        return pending_tasks
