"""The underwater image simulator: scenes, water optics and the camera model."""
