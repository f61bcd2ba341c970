"""Defaults and limits that the library, the command line and the nodes share. Has no heavy imports."""

from .errors import PhysMambaError

DEVICE = "auto"
BACKEND = "auto"
LOOK = ""  # The checkpoint's first look.
STRENGTH = 1.0
MAX_STRENGTH = 2.0
DENOISE = 1.0
MAX_DENOISE = 2.0
REMOVE_SNOW = False
SMOOTHING = 0.5  # Seconds.
MAX_SMOOTHING = 10.0
JPEG_QUALITY = 85
BITRATE = "6M"
ENCODER = "auto"
FRAME_RATE = 30.0  # Frames per second, for a directory of images.
CAMERA_NAME = "camera"  # As in camera_info_manager.
STILL_FORMAT = "jpg"
RAW_FORMAT = "tif"  # The output format for camera RAW files in a directory.
BITS = 0  # Significant bits of 16-bit samples; 0 detects them from the frames.
ADAPT_STEPS = 300
RESTORER_STEPS = 500  # For the restorer that is trained with a detector.
RESTORER_BATCH = 8
THRESHOLD = 0.25
IOU = 0.7
IMAGE_SIZE = 0  # The size that the detector was trained at.
MAX_IMAGE_SIZE = 4096

# The maximum pixel count of a frame, and the limit's name in error messages.
MAX_VIDEO_SIZE = 8192 * 4320, "8K"
MAX_PHOTO_SIZE = 16384 * 8192, "134 megapixels"
_MAX_SIDE = 16384


def validate_frame_size(width: int, height: int, limit: tuple[int, str] = MAX_VIDEO_SIZE) -> None:
    """Raise PhysMambaError if a frame is empty or exceeds `limit`."""
    max_pixel_count, limit_name = limit
    if width < 1 or height < 1:
        raise PhysMambaError(f"the frame is empty ({width}x{height})")
    if width * height > max_pixel_count or max(width, height) > _MAX_SIDE:
        raise PhysMambaError(f"{width}x{height} is past the limit of {limit_name}, and {_MAX_SIDE} on one side")


def validate_range(name: str, value: float, maximum: float) -> float:
    """Return `value` as a float, or raise PhysMambaError unless it is from 0 to `maximum`."""
    try:
        if 0 <= value <= maximum:
            return float(value)
    except TypeError:
        pass
    raise PhysMambaError(f"{name} must be a number from 0 to {maximum:g}, not {value!r}")


class BoundedNumber:
    """A descriptor that accepts a number from 0 to `maximum`."""

    def __init__(self, maximum: float) -> None:
        self.maximum = maximum

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> float:
        return getattr(instance, f"_{self.name}")

    def __set__(self, instance: object, value: float) -> None:
        setattr(instance, f"_{self.name}", validate_range(self.name, value, self.maximum))
