"""Readers of data sets in their downloaded layout: image pairs, and labelled images."""
