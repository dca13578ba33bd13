"""Decides which ids get a row, for the id maps of both JAX and torch.

An id map is a hash table in which the number of an id's hash slot is the id's row.
_backend/hash_table.py decides which hash slot an id gets. This file adds the statistics and
admission: with `min_count` above 1, a second hash table counts the ids that wait for a row.

The code uses only what JAX's and NumPy's arrays have in common, and leaves the rest to an
`Operations`. JAX's map replaces the entries of a dict of arrays. The torch bridge passes NumPy views
of its tensors, which the same statements change in place.
"""

import operator
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax.typing import DTypeLike

from .._backend import MAX_ROWS, WIDTH, Find, HashTable, Insert
from .._backend.hash_table import Inserted

AnyArray: TypeAlias = Any  # One call uses either JAX's arrays or NumPy's throughout.
Arrays: TypeAlias = dict[str, AnyArray]
Layout: TypeAlias = dict[str, tuple[tuple[int, ...], DTypeLike]]

_MAX_CAPACITY = MAX_ROWS + 1 - WIDTH  # Keeps the number of every hash slot within int32.
_MAX_COUNT = 2**30
# The least capacity of the table that counts waiting ids. If that table were as small as a small
# map, each batch would evict the counts of the batch before.
_LEAST_WAITING = 2**14


class Operations(Protocol):
    """Runs the operations that JAX and NumPy spell differently. Each may write in place."""

    def find(self, task: Find) -> AnyArray:
        """Returns each key's hash slot, or -1."""

    def insert(self, task: Insert) -> Inserted:
        """Gives the keys hash slots, as far as there is room."""

    def clear(self, counts: AnyArray, places: AnyArray, where: AnyArray) -> AnyArray:
        """Returns `counts` with zeros at those of `places` for which `where` is true."""

    def increment(self, counts: AnyArray, places: AnyArray, where: AnyArray) -> AnyArray:
        """Returns `counts` plus 1 for each of `places` for which `where` is true, repeats included."""


def checked_settings(capacity: int, min_count: int) -> tuple[int, int]:
    """Checks the arguments with which a user builds a map.

    Args:
        capacity: The number of rows.
        min_count: How many times an id must be seen before it gets a row.

    Returns:
        Both as plain integers.
    """
    return (
        _whole_number("capacity", capacity, _MAX_CAPACITY),
        _whole_number("min_count", min_count, _MAX_COUNT),
    )


def layout(capacity: int, min_count: int) -> Layout:
    """Describes the arrays of a map, which all start as zeros.

    Checkpoints hold these arrays, so their names, shapes and dtypes must not change.

    Args:
        capacity: The number of rows.
        min_count: How many times an id must be seen before it gets a row.

    Returns:
        The shape and dtype of each array, by name.
    """
    buckets, waiting = (-(-n // WIDTH) for n in (capacity, max(capacity, _LEAST_WAITING)))
    arrays: Layout = {
        "keys": ((buckets, WIDTH, 2), np.uint32),
        "stamps": ((buckets, WIDTH), np.uint32),
        "clock": ((), np.uint32),
        "size": ((), np.int32),
        "evictions": ((), np.uint32),
    }
    if min_count > 1:
        arrays["waiting_keys"] = (waiting, WIDTH, 2), np.uint32
        arrays["waiting_stamps"] = (waiting, WIDTH), np.uint32
        arrays["counts"] = (waiting * WIDTH,), np.uint32
    return arrays


def row_table(arrays: Arrays, capacity: int) -> HashTable:
    """Returns the hash table whose hash slots are the rows.

    Args:
        arrays: The map's arrays, as `layout` describes them.
        capacity: The number of rows.
    """
    return HashTable(arrays["keys"], arrays["stamps"], capacity)


def waiting_table(arrays: Arrays) -> HashTable:
    """Returns the hash table whose hash slots are positions in `arrays["counts"]`."""
    return HashTable(arrays["waiting_keys"], arrays["waiting_stamps"], len(arrays["counts"]))


def assign(
    ops: Operations, arrays: Arrays, capacity: int, min_count: int, keys: AnyArray, wanted: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Looks a batch of keys up, and gives rows to the new keys that have been seen often enough.

    Args:
        ops: The operations for this kind of array.
        arrays: The map's arrays, as `layout` describes them. This function updates the dict.
        capacity: The number of rows.
        min_count: How many times a key must be seen before it gets a row.
        keys: `uint32[n, 2]`.
        wanted: `bool[n]`, which is false for padding.

    Returns:
        Two `int32[n]`: each key's row or -1, and each newly assigned row once, with -1 elsewhere.
    """
    arrays["clock"] += 1
    # The clock skips 0 when it wraps, since a stamp of 0 marks a free hash slot.
    arrays["clock"] += (arrays["clock"] == 0).astype(np.uint32)
    table = row_table(arrays, capacity)
    if min_count > 1:
        held = ops.find(Find(table, keys)) >= 0
        places, often = _count(ops, arrays, min_count, keys, wanted & ~held)
        wanted = wanted & (held | often)
    rows, fresh, evicted, table = ops.insert(Insert(table, keys, wanted, arrays["clock"]))
    is_fresh = fresh >= 0
    if min_count > 1:  # Clear admitted ids' counts, so that evicted ids start at 0.
        arrays["counts"] = ops.clear(arrays["counts"], places, is_fresh)
    arrays["keys"], arrays["stamps"] = table.keys, table.stamps
    arrays["size"] += is_fresh.sum(dtype=np.int32) - evicted.astype(np.int32)
    arrays["evictions"] += evicted
    return rows, fresh


def _count(
    ops: Operations, arrays: Arrays, min_count: int, keys: AnyArray, wanted: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Counts one occurrence of each wanted key, updating the counting arrays in `arrays`.

    Returns:
        For each key, the position of its count or -1, and whether the count has reached `min_count`.
    """
    places, fresh, _, table = ops.insert(
        Insert(waiting_table(arrays), keys, wanted, arrays["clock"])
    )
    counts, counted = ops.clear(arrays["counts"], fresh, fresh >= 0), places >= 0
    # Counting stops at min_count, or the count of an id that never finds a row would overflow.
    counts = ops.increment(counts, places, counted & (counts[places] < min_count))
    arrays.update(waiting_keys=table.keys, waiting_stamps=table.stamps, counts=counts)
    return places, counted & (counts[places] >= min_count)


def _whole_number(name: str, value: int, highest: int) -> int:
    """Returns the argument called `name` as an int, after checking that it is from 1 to `highest`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer. Convert it with int().")
    if not 1 <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}. Pass a number from 1 to {highest}.")
    return operator.index(value)
