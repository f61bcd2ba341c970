"""`phys-mamba restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from ..utils.shard import Shard
from .errors import raise_on_input_errors
from .options import ForceOption, InputOptions, RestorerOptions, SmoothingOption, TopicsOption


def run_restore(
    input_path: Annotated[Path, Argument(metavar="INPUT", help="A photo, a directory of photos, a video or a bag.")],
    output_path: Annotated[
        Path, Argument(metavar="OUTPUT", help="The output. Its extension sets the format; stills need a directory.")
    ],
    *,
    force: ForceOption = False,
    side_by_side: Annotated[
        bool, Option("--side-by-side", help="Show each raw frame to the left of the restored one.")
    ] = False,
    lock: Annotated[
        bool, Option("--lock", help="Keep colours consistent between frames, for a mosaic or a 3D model.")
    ] = False,
    stereo: Annotated[bool, Option("--stereo", help="Give a bag's cameras one colour correction.")] = False,
    range_source: Annotated[
        str | None, Option("--range", help="Use range from this depth or Range topic, or these photos' depth images.")
    ] = None,
    still_interval_s: Annotated[
        float | None,
        Option("--every", metavar="SECONDS", help="Write stills at this interval; 0 writes every frame."),
    ] = None,
    still_format: Annotated[
        str, Option(help="The format of stills: jpg, png, tif, webp or heic.")
    ] = defaults.STILL_FORMAT,
    raw_format: Annotated[
        str, Option(help="The output format for camera RAW files in a directory: tif, jpg, png, webp or heic.")
    ] = defaults.RAW_FORMAT,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Restore only part I of N of a directory of photos, counted from 1.")
    ] = None,
    frame_rate: Annotated[
        float | None,
        Option("--rate", help="The frames per second of a video made from a directory; by default, 30."),
    ] = None,
    no_audio: Annotated[bool, Option("--no-audio", help="Omit a video's audio, as a GIF requires.")] = False,
    topics: TopicsOption = None,
    replace_raw: Annotated[bool, Option("--replace", help="In a bag, replace raw frames with restored ones.")] = False,
    jpeg_quality: Annotated[
        int, Option(min=1, max=100, help="The quality of a bag's restored JPEG frames.")
    ] = defaults.JPEG_QUALITY,
    input_options: InputOptions,
    smoothing: SmoothingOption = defaults.SMOOTHING,
    restorer_options: RestorerOptions,
) -> None:
    """Restore a photo, a directory of photos, a video or a bag."""
    from ..offline.job import RestoreJob

    job = RestoreJob(
        restorer_options.create_restorer(),
        input_path,
        output_path,
        force=force,
        side_by_side=side_by_side,
        smoothing=smoothing,
        topics=topics or [],
        replace_raw=replace_raw,
        jpeg_quality=jpeg_quality,
        bits=input_options.bits,
        time_range=input_options.parse_time_range(),
        still_interval_s=still_interval_s,
        still_format=still_format,
        frame_rate=frame_rate,
        keep_audio=not no_audio,
        lock=lock,
        stereo=stereo,
        ranges=range_source,
        raw_format=raw_format,
        shard=None if shard is None else Shard.from_string(shard),
        restorer_arguments=vars(restorer_options),
    )
    error_count = job.run()
    raise_on_input_errors(error_count)
