"""One rule a primitive. A primitive without one has a dense result, so a gap is never wrong."""

from . import arithmetic, control, devices, layout, lookups

__all__ = ["arithmetic", "control", "devices", "layout", "lookups"]
