"""Tells a few rows of a table from a large part of it, by shape alone."""

from collections.abc import Sequence

Shape = tuple[int, ...]

# An axis shorter than this may well be a batch, or the axis along which tables are stacked.
MANY_ROWS = 1024
# A pass over fewer entries than this takes microseconds.
FEW_ENTRIES = 2**14


def length(table: Shape) -> int:
    """Returns a table's longest axis apart from its width, or the length of a vector."""
    return max(table[:-1] or table, default=0)


def spans_rows(window: Sequence[int], table: Shape) -> bool:
    """Returns whether a piece of a table has `MANY_ROWS` and at least a quarter of the table's length.

    The axes of `window`, the piece's shape, may be in any order, since the table may have been
    transposed.
    """
    sizes = list(window)
    if len(table) > 1 and table[-1] in sizes:
        sizes.remove(table[-1])
    return max(sizes, default=0) >= max(length(table) // 4, MANY_ROWS)
