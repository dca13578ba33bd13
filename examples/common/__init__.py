"""Holds what the examples share: file readers, the text task, options and a launcher."""
