"""Follows which rows each step writes, for an average of the weights and for small checkpoints."""

from .average import averaged_params, track_average
from .changes import track_changes
from .checkpoints import apply_changes, take_changes

__all__ = ["apply_changes", "averaged_params", "take_changes", "track_average", "track_changes"]
