"""Finds out, without running a step, whether its cost follows the batch or the table.

Two sources are needed. The jaxpr shows what the step computes, and at which source line (`traced.py`).
Only the compiled program shows what XLA made of that, such as a copy or a cast that it did not fuse
away (`compiled.py`). `problems.py` turns both into messages, and `hints.py` adds those about costs
that do not grow with a table.
"""

from .report import check_step

__all__ = ["check_step"]
