"""Manages tables whose rows change: maps raw ids to rows, and resets, adds, moves and freezes rows."""

from .encoding import encode_ids
from .freeze import freeze_rows
from .id_map import IdMap
from .reset import grow, reset_rows
from .select import select_rows
from .tracking import apply_changes, averaged_params, take_changes, track_average, track_changes

__all__ = [
    "IdMap",
    "apply_changes",
    "averaged_params",
    "encode_ids",
    "freeze_rows",
    "grow",
    "reset_rows",
    "select_rows",
    "take_changes",
    "track_average",
    "track_changes",
]
