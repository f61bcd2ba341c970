"""Plays a recording in a loop, in place of a live camera."""

import time
from fractions import Fraction
from functools import partial
from pathlib import Path

from ..io import sources
from ..io.network.live_decoder import LossStatistics
from ..io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, FrameHeader, ImageFrame
from ..io.ros_messages.message_decoder import MessageDecoder
from ..io.sources import playback
from ..io.video.video_reader import VideoReader
from ..utils.errors import PhysMambaError
from ..utils.throttling import WarningThrottle


def read_pixel_aspect_ratio(path: Path) -> Fraction:
    """Return the width of an upright frame's pixel, divided by its height."""
    if sources.detect_source_type(path) != "video":
        return Fraction(1)
    with VideoReader(path) as video:
        ratio = video.stream.sample_aspect_ratio
        next(video.decode_frames())  # Sets the orientation.
        stored_ratio = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
        return 1 / stored_ratio if abs(video.orientation.b) > abs(video.orientation.a) else stored_ratio


class PlaybackSource:
    """Has the interface of `LiveSource`. The arguments are those of `sources.iter_recorded_messages`."""

    dropped_count = 0  # A slow reader slows the playback instead.

    def __init__(self, path: Path, rate: float, topic: str, bits: int) -> None:
        if not 0.01 <= rate <= 1000:
            raise PhysMambaError(f"rate must be from 0.01 to 1000, not {rate:g}")
        self.name = str(path)
        self.loss = LossStatistics()
        self._decoder = MessageDecoder(self.name, bits)
        iter_messages = partial(sources.iter_recorded_messages, path, rate, topic, bits)
        self._messages = playback.loop_messages(iter_messages, 1 / rate, self.name)
        self._schedule = playback.PlaybackSchedule()
        self._warn_throttled = WarningThrottle()
        self._error: str | None = None  # The latest error since the last decoded frame.
        self._next_message = next(self._messages)
        self.pixel_aspect_ratio = read_pixel_aspect_ratio(path)

    def get_warnings(self) -> list[str]:
        return list(filter(None, [self._error]))

    def dequeue_frame(self, timeout_s: float) -> ImageFrame | None:
        """Return the next frame, stamped with the current time, or None if it is not due within `timeout_s`."""
        message = self._next_message
        delay_s = self._schedule.get_delay(message)
        time.sleep(min(max(delay_s, 0), timeout_s))
        if delay_s > timeout_s:
            return None
        self._next_message = next(self._messages)
        if message.msgtype == CAMERA_INFO_MSGTYPE:
            return None
        try:
            frame = self._decoder.decode_message(message.data, message.msgtype)
            if self._decoder.has_loss:
                self.loss.add_damaged_frame()
                self._report_error("packets are missing; frames are withheld until the next key frame")
            if frame:
                self._error = None
                return frame.decode_image()._replace(header=FrameHeader(time.time_ns(), ""))
        except PhysMambaError as error:
            self._report_error(str(error))
        return None

    def close(self) -> None:
        self._messages.close()

    def _report_error(self, cause: str) -> None:
        self._error = f"{self.name}: {cause}"
        self._warn_throttled(self._error)
