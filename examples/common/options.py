"""Defines argument types for the examples' command lines."""

import argparse


def positive(text: str) -> int:
    """Parses an integer of at least 1, for argparse's `type`."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)
