"""Restores a live camera and sends it to ground stations, browsers and files, without ROS."""
