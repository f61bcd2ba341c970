"""Video file decoding and encoding."""
