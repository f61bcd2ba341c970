"""Errors, limits, file handling, YAML parsing, threads and progress reporting, shared by all other packages."""
