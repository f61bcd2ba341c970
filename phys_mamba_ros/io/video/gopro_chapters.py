"""The start time of a GoPro chapter. Many models give every chapter of a recording the creation time of the first."""

import logging
import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import PhysMambaError
from .timecode import parse_timecode
from .video_reader import VideoReader
from .video_tags import parse_creation_time

log = logging.getLogger(__name__)

# GH010042 is followed by GH020042 and, on older models, GOPR0042 by GP010042.
_CHAPTER_NAME = re.compile(r"(?P<prefix>G[A-Z])(?P<chapter>\d\d)(?P<recording>\d{4})(?P<ending>.*)", re.IGNORECASE)
_DAY_S = 24 * 3600
# The timecode is the local time of day, and the creation time may be UTC, so a longer lead may be a time zone.
_MAX_TIMECODE_LEAD_S = 55 * 60
_MIN_TIMECODE_LEAD_S = 120  # Non-drop-frame timecode drifts from the clock by up to 87 s a day.


class _Chapter(NamedTuple):
    creation_time: datetime | None
    duration_s: float
    timecode_s: float | None


def _describe_chapter(video: VideoReader) -> _Chapter:
    timecode = video.stream.metadata.get("timecode") or video.container.metadata.get("timecode", "")
    frame_index = parse_timecode(timecode, float(video.frame_rate))
    return _Chapter(
        parse_creation_time(video.container.metadata),
        float((video.stream.duration or 0) * (video.stream.time_base or 0)),
        None if frame_index is None else frame_index / float(video.frame_rate),
    )


def _read_earlier_chapters(path: Path) -> list[_Chapter | None]:
    """Return the chapters before `path` by its name, in order, with None for each that is missing or unreadable."""
    match = _CHAPTER_NAME.fullmatch(path.name)
    if not match:
        return []
    prefixes = [f"{match['prefix']}{number:02}" for number in range(1, int(match["chapter"]))]
    if match["prefix"].upper() == "GP":
        prefixes.insert(0, "GOPR" if match["prefix"].isupper() else "gopr")
    chapters: list[_Chapter | None] = []
    for prefix in prefixes:
        try:
            with VideoReader(path.with_name(prefix + match["recording"] + match["ending"])) as video:
                chapters.append(_describe_chapter(video))
        except PhysMambaError:
            chapters.append(None)
    return chapters


def _find_offset_from_chapters(chapter: _Chapter, earlier_chapters: list[_Chapter | None]) -> float | None:
    found = [other for other in earlier_chapters if other]
    if found and found[-1].creation_time != chapter.creation_time:
        return 0  # Each chapter has its own creation time.
    if found and len(found) == len(earlier_chapters):
        return sum(other.duration_s for other in found)
    first = earlier_chapters[0] if earlier_chapters else None
    if first and first.timecode_s is not None and chapter.timecode_s is not None:
        return (chapter.timecode_s - first.timecode_s) % _DAY_S or None
    return None


def find_start_time(path: Path, video: VideoReader) -> datetime | None:
    """Return the capture time of the first frame of `video`, which is open on `path`, or None if it has no date.

    It is the creation time, plus the length of a GoPro recording's earlier chapters if they have the same one.
    Without their files, that length is the timecode's lead over the creation time.
    """
    chapter = _describe_chapter(video)
    if chapter.creation_time is None:
        return None
    earlier_chapters = _read_earlier_chapters(path)
    offset_s = _find_offset_from_chapters(chapter, earlier_chapters)
    is_gopro = earlier_chapters or "GoPro" in video.stream.metadata.get("handler_name", "")
    if offset_s is None and is_gopro and chapter.timecode_s is not None:
        midnight = chapter.creation_time.replace(hour=0, minute=0, second=0, microsecond=0)
        lead_s = (chapter.timecode_s - (chapter.creation_time - midnight).total_seconds()) % _DAY_S
        if (0 if earlier_chapters else _MIN_TIMECODE_LEAD_S) <= lead_s < _MAX_TIMECODE_LEAD_S:
            offset_s = lead_s
    if offset_s is None and earlier_chapters:
        log.warning(
            "%s: its creation time may be that of the recording's first chapter; "
            "for exact capture times, put the earlier chapters in the same directory",
            path,
        )
    return chapter.creation_time + timedelta(seconds=offset_s or 0)
