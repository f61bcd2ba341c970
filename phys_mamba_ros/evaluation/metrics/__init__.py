"""Image quality, colour, stability and keypoint metrics."""
