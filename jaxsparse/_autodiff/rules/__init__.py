"""One rule a primitive. A primitive without one has a dense result, so a gap is never wrong."""

from . import arithmetic, control, layout, lookups

__all__ = ["arithmetic", "control", "layout", "lookups"]
