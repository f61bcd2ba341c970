"""Colour chart detection and colour matrix fitting."""
