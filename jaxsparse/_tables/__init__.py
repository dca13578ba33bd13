"""Tables whose rows come and go: raw ids, and resetting, adding and freezing rows."""

from .encoding import encode_ids
from .freeze import freeze_rows
from .id_map import IdMap
from .reset import grow, reset_rows

__all__ = ["IdMap", "encode_ids", "freeze_rows", "grow", "reset_rows"]
