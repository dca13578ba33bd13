"""Telling a few rows of a table from a good part of it."""

from collections.abc import Sequence

Shape = tuple[int, ...]

# Fewer rows than this may well be a batch, or one table's place in a stack.
MANY_ROWS = 1024


def length(table: Shape) -> int:
    """The longest axis before the width."""
    return max(table[:-1] or table, default=0)


def spans_rows(window: Sequence[int], table: Shape) -> bool:
    """Whether a piece of the table, with its axes in any order, is about as long as the table."""
    sizes = list(window)
    if len(table) > 1 and table[-1] in sizes:
        sizes.remove(table[-1])
    return max(sizes, default=0) >= max(length(table) // 4, MANY_ROWS)
