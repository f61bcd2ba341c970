"""Image file formats, metadata, bit depth and HDR."""
