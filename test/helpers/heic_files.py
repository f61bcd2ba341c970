"""Writes HEIC photos without the package's own writer."""

import pillow_heif


def write_heic(path, pixels, **options):
    mode = "RGB" if pixels.itemsize == 1 else "RGB;16"
    pillow_heif.encode(mode, pixels.shape[1::-1], pixels.tobytes(), path, quality=95, chroma=444, **options)
