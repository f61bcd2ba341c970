"""Serialization of ROS image, video and range messages, without ROS."""
