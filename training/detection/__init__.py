"""Training of detectors, and of restoration networks through a detector."""
