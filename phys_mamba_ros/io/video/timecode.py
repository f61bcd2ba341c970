"""SMPTE timecode: `HH:MM:SS:FF`, or `HH:MM:SS;FF` for drop-frame."""

import re

_TIMECODE = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d{1,3})")
_MINUTES_PER_DAY = 24 * 60


def _count_frames_before(minute: int, frame_rate: float, separator: str) -> tuple[int, int]:
    """Return the number of frames before a minute of the day, and the frame number that the minute starts at.

    Drop-frame timecode skips the first 2 numbers at 29.97 fps, or 4 at 59.94, except in every tenth minute.
    """
    nominal_rate = max(1, round(frame_rate))
    dropped_count = nominal_rate // 15 if separator != ":" and nominal_rate % 30 == 0 else 0
    frame_count = minute * 60 * nominal_rate - dropped_count * (minute - (minute + 9) // 10)
    return frame_count, dropped_count if minute % 10 else 0


def parse_timecode(timecode: str, frame_rate: float) -> int | None:
    """Return the number of frames since 00:00:00:00, or None if `timecode` is invalid."""
    match = _TIMECODE.fullmatch(timecode)
    if not match:
        return None
    hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
    frame_count, first_number = _count_frames_before(60 * hours + minutes, frame_rate, match[4])
    return frame_count + seconds * round(frame_rate) + frames - first_number


def advance_timecode(timecode: str, offset_s: float, frame_rate: float) -> str | None:
    """Return the timecode `offset_s` seconds later, wrapped at 24 hours, or None if `timecode` is invalid."""
    index = parse_timecode(timecode, frame_rate)
    if index is None:
        return None
    separator = timecode[len("HH:MM:SS")]
    index += round(offset_s * frame_rate)
    index %= _count_frames_before(_MINUTES_PER_DAY, frame_rate, separator)[0]
    minute = max(m for m in range(_MINUTES_PER_DAY) if _count_frames_before(m, frame_rate, separator)[0] <= index)
    frame_count, first_number = _count_frames_before(minute, frame_rate, separator)
    seconds, frames = divmod(index - frame_count + first_number, max(1, round(frame_rate)))
    return f"{minute // 60:02}:{minute % 60:02}:{seconds:02}{separator}{frames:02}"
