"""Writes DNG files from a simulated camera with sRGB primaries."""

import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational

WHITE_LEVEL = 2**14 - 1
XYZ_TO_SRGB = (32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570)  # In units of 1/10000.


def decode_srgb(encoded):
    """Convert sRGB values from 0 to 1 to linear values."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def write_dng(path, linear_rgb, exif_data=b""):
    """Write HxWx3 linear RGB from 0 to 1 as a 14-bit RGGB mosaic, with the tags in `exif_data`."""
    mosaic = linear_rgb[..., 1].copy()
    mosaic[::2, ::2] = linear_rgb[::2, ::2, 0]
    mosaic[1::2, 1::2] = linear_rgb[1::2, 1::2, 2]
    strip = np.rint(mosaic.clip(0, 1) * WHITE_LEVEL).astype("<u2").tobytes()
    source = Image.Exif()
    source.load(exif_data)
    tags = Image.Exif()
    tags.endian = "<"
    tags.update({tag: source.get_ifd(tag) if tag in (IFD.Exif, IFD.GPSInfo) else source[tag] for tag in source})
    tags.update(
        {
            Base.NewSubfileType: 0,
            Base.ImageWidth: mosaic.shape[1],
            Base.ImageLength: mosaic.shape[0],
            Base.BitsPerSample: 16,
            Base.Compression: 1,
            Base.PhotometricInterpretation: int(tifffile.PHOTOMETRIC.CFA),
            Base.Make: "Test",
            Base.StripOffsets: 0,
            Base.SamplesPerPixel: 1,
            Base.RowsPerStrip: mosaic.shape[0],
            Base.StripByteCounts: len(strip),
            Base.CFARepeatPatternDim: (2, 2),
            tifffile.TIFF.TAGS["CFAPattern"]: bytes([0, 1, 1, 2]),
            Base.DNGVersion: bytes([1, 4, 0, 0]),
            Base.UniqueCameraModel: "Test camera",
            Base.WhiteLevel: WHITE_LEVEL,
            Base.ColorMatrix1: tuple(IFDRational(value, 10000) for value in XYZ_TO_SRGB),
            Base.AsShotNeutral: (IFDRational(1),) * 3,
        }
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tags.tobytes().removeprefix(b"Exif\0\0") + strip)
