"""Moves the ids of a map into hash tables of another size, on the host."""

import numpy as np

from .. import _backend
from .._backend import HashTable, Insert
from .admission import Arrays, layout, row_table, waiting_table

# Keys are inserted in parts, because the XLA form needs several hundred bytes of temporaries for each
# key. There are few parts, because each copies the table.
_MOST_PARTS, _LEAST_PART = 16, 2**16


def resized(
    old: Arrays, old_capacity: int, capacity: int, min_count: int
) -> tuple[Arrays, np.ndarray]:
    """Builds the arrays of a map of another capacity, which holds as many of the old ids as fit.

    Args:
        old: The map's arrays, in NumPy.
        old_capacity: The map's number of rows.
        capacity: The new number of rows.
        min_count: The map's `min_count`.

    Returns:
        The new arrays, in NumPy, and for each new row the old row of its id, or -1 if it is free.
    """
    new: Arrays = {name: np.zeros(*spec) for name, spec in layout(capacity, min_count).items()}
    rows = _move(row_table(old, old_capacity), row_table(new, capacity), old["clock"])
    if min_count > 1:
        places = _move(waiting_table(old), waiting_table(new), old["clock"])
        new["counts"][:] = np.where(places >= 0, old["counts"][places], 0)
    new["clock"] += old["clock"]
    new["size"] += np.count_nonzero(rows >= 0)
    new["evictions"] += old["evictions"]
    new["evictions"] += np.uint32(old["size"] - new["size"])
    return new, rows


def _move(old: HashTable, new: HashTable, clock: np.ndarray) -> np.ndarray:
    """Copies keys and their stamps into the empty table `new`, the most recently used first.

    Returns:
        For each slot of `new`, the slot of `old` that its key came from, or -1.
    """
    keys, stamps = np.reshape(old.keys, (-1, 2)), np.ravel(old.stamps)
    sources = np.flatnonzero(stamps)
    if len(new.keys) == len(old.keys) and new.capacity >= old.capacity:
        slots = sources  # Every key has the same buckets as before, so it can keep its slot.
    else:
        sources = sources[np.argsort(clock - stamps[sources], kind="stable")]
        part = min(len(keys), max(_LEAST_PART, len(keys) // _MOST_PARTS))
        slots = _slots_in(new, keys[sources], part)
        sources, slots = sources[slots >= 0], slots[slots >= 0]
    np.reshape(new.keys, (-1, 2))[slots] = keys[sources]
    np.ravel(new.stamps)[slots] = stamps[sources]
    origins = np.full(new.capacity, -1, np.int32)
    origins[slots] = sources
    return origins


def _slots_in(table: HashTable, keys: np.ndarray, part: int) -> np.ndarray:
    """Returns the slot that each key takes in an empty table, or -1 if earlier keys leave no room.

    The keys are inserted `part` at a time. All get one stamp, so that none evicts another.
    """
    slots = np.empty(len(keys), np.int32)
    for start in range(0, len(keys), part):
        count = min(part, len(keys) - start)
        padded = np.pad(keys[start : start + count], ((0, part - count), (0, 0)))
        task = Insert(table, padded, np.arange(part) < count, np.uint32(1))  # type: ignore[arg-type]
        found, _, _, table = _backend.run(task)
        slots[start : start + count] = np.asarray(found)[:count]
    return slots
