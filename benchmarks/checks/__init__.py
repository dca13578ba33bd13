"""Holds checks that pass or fail, and that need a GPU, its compiler or much memory."""
