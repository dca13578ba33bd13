"""Rewrites a forward pass so that its lookups come before any work that keeps rows apart.

`f(table)[ids]` becomes `f(table[ids])` wherever row i of `f(table)` depends only on row i of the table.
JAX then differentiates the new program, so both passes cost the batch.

* `interpreter.py` replays the jaxpr, and decides which lookups to move.
* `ledger.py` finds the arrays that are better computed whole.
* `reader.py` computes some rows of an array from rows of its operands.
* `rowwise.py` has the rules for primitives that leave each row at its position.
* `calls.py` extends those rules to calls, including calls with custom derivatives.
* `moves.py` has the rules for primitives that move rows, such as slices, joins and other lookups.
* `meshes.py` keeps the rows' types free of the shardings of their tables.
"""

from . import calls, moves  # noqa: F401  Importing the rules registers them.
from .interpreter import may_move, with_lookups_first

__all__ = ["may_move", "with_lookups_first"]
