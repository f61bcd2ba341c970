"""Noise reduction at full resolution: motion estimation, temporal and spatial filters, and snow removal."""
