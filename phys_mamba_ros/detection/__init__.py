"""Object detection with YOLOv8, and its results as messages and drawings."""
