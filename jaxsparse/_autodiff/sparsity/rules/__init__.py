"""Registers the sparsity rules. A primitive without a rule has a dense, correct result."""

from . import arithmetic, control, devices, layout, lookups

__all__ = ["arithmetic", "control", "devices", "layout", "lookups"]
