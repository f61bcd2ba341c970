"""Readers and writers for images, video, ROS messages, bags and network streams. Imports only `utils`."""
