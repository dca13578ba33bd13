"""Defines `IdMap`, which assigns the rows of a table to raw ids.

The map is a hash table in which the number of an id's hash slot is the id's row.
_backend/hash_table.py decides which hash slot an id gets. This file adds the checks, the statistics
and admission: with `min_count` above 1, a second hash table counts the ids that wait for a row.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .. import _backend
from .._backend import MAX_ROWS, WIDTH, Find, HashTable, Insert

_MAX_CAPACITY = MAX_ROWS + 1 - WIDTH  # Keeps the number of every hash slot within int32.
_MAX_COUNT = 2**30
# The least capacity of the table that counts waiting ids. If that table were as small as a small
# map, each batch would evict the counts of the batch before.
_LEAST_WAITING = 2**14


@jax.tree_util.register_pytree_with_keys_class
class IdMap:
    """Gives each id a distinct row in `range(capacity)`, reusing the least recently used rows.

    The map is a pytree of plain arrays: pass it through the step, donate it, and save it with the
    table. The same batches give the same rows on any device and with any number of threads.

    An id's hash picks 32 candidate rows. If none of them is free, the id evicts the owner of the
    candidate that has gone unused for the most calls of `assign`. It never evicts an id of the same
    batch.

    Args:
        capacity: The number of rows in the table. Few ids are evicted until the map is 90% full.
        min_count: How many times `assign` must have seen an id before the id gets a row. Counts are
            kept for `capacity` ids, or for 16,384 if that is more. Beyond that, the counts of the
            least recently seen ids are dropped.

    >>> rows, fresh, id_map = jaxsparse.IdMap(8).assign(jaxsparse.encode_ids(["a", "b", "a"]))
    >>> rows.tolist(), fresh.tolist(), int(id_map.size)
    ([0, 1, 0], [0, 1, -1], 2)
    >>> id_map.lookup(jaxsparse.encode_ids(["b", "c"])).tolist()
    [1, -1]
    """

    # Pickles hold the names of these attributes, and checkpoints hold the keys of `_arrays`.
    _capacity: int
    _min_count: int
    _arrays: dict[str, Array]

    def __init__(self, capacity: int, *, min_count: int = 1) -> None:
        self._capacity = _whole_number("capacity", capacity, _MAX_CAPACITY)
        self._min_count = _whole_number("min_count", min_count, _MAX_COUNT)
        self._arrays = {
            name: _backend.on_huge_pages(jnp.zeros(*layout))
            for name, layout in _layout(self._capacity, self._min_count).items()
        }

    @property
    def capacity(self) -> int:
        """Returns the number of rows that the map can assign."""
        return self._capacity

    @property
    def min_count(self) -> int:
        """Returns how many times an id must be seen before it gets a row."""
        return self._min_count

    @property
    def size(self) -> Array:
        """Returns the number of ids that have a row, as an int32."""
        return self._arrays["size"]

    @property
    def evictions(self) -> Array:
        """Returns how many times an id has lost its row, as a uint32 that wraps at 2^32."""
        return self._arrays["evictions"]

    def lookup(self, keys: ArrayLike) -> Array:
        """Looks ids up without changing the map, so a lookup does not protect an id from eviction.

        Args:
            keys: The result of `encode_ids`.

        Returns:
            The row of each id, or -1 for an id that has no row, in the shape of the ids.
        """
        keys = _checked(keys)
        with _backend.use_mesh_of(self, keys):
            table = _table(self._whole_arrays(), "", self._capacity)
            return _like_ids(_backend.run(Find(table, _flat(keys, 2))), keys)

    def assign(self, keys: ArrayLike, where: ArrayLike | None = None) -> tuple[Array, Array, IdMap]:
        """Looks ids up, and gives rows to new ids. Under jit with donation, the map changes in place.

        Args:
            keys: The result of `encode_ids`.
            where: Booleans that broadcast to the shape of the ids. An id is padding where this is
                false.

        Returns:
            `(rows, fresh, id_map)`, of which the first two have the shape of the ids. `rows` is -1
            for padding, for an id seen fewer than `min_count` times, and for an id whose 32
            candidate rows all belong to this batch. `fresh` holds each newly assigned row once, and
            -1 elsewhere: pass it to `reset_rows`. `id_map` is the updated map.
        """
        keys = _checked(keys)
        with _backend.use_mesh_of(self, keys):
            arrays, flat, wanted = self._whole_arrays(), _flat(keys, 2), _wanted(where, keys)
            # The clock skips 0 when it wraps, since a stamp of 0 marks a free hash slot.
            clock = arrays["clock"] = jnp.maximum(arrays["clock"] + 1, 1)
            table = _table(arrays, "", self._capacity)
            if self._min_count > 1:
                held = _backend.run(Find(table, flat)) >= 0
                places, often = self._count(arrays, flat, wanted & ~held)
                wanted = wanted & (held | often)
            rows, fresh, evicted, table = _backend.run(Insert(table, flat, wanted, clock))
            if self._min_count > 1:  # Clear admitted ids' counts, so that evicted ids start at 0.
                arrays["counts"] = _cleared(arrays["counts"], jnp.where(fresh >= 0, places, -1))
            arrays["keys"], arrays["stamps"] = table.keys, table.stamps
            arrays["size"] += jnp.sum(fresh >= 0, dtype=jnp.int32) - evicted.astype(jnp.int32)
            arrays["evictions"] += evicted
            leaves = map(_backend.replicated, arrays.values())
            new = self.tree_unflatten((self._capacity, self._min_count), leaves)
            return _like_ids(rows, keys), _like_ids(fresh, keys), new

    def _count(self, arrays: dict[str, Array], keys: Array, wanted: Array) -> tuple[Array, Array]:
        """Counts one occurrence of each wanted key, replacing the counting arrays in `arrays`.

        Returns:
            For each key, the position of its count or -1, and whether the count has reached
            `min_count`.
        """
        table = _table(arrays, "waiting_", len(arrays["counts"]))
        places, fresh, _, table = _backend.run(Insert(table, keys, wanted, arrays["clock"]))
        counts = _cleared(arrays["counts"], fresh)
        # Counting stops at min_count, or the count of an id that never finds a row would overflow.
        short = counts.at[places].get(mode="clip", wrap_negative_indices=False) < self._min_count
        counts = counts.at[places].add(
            short.astype(counts.dtype), mode="drop", wrap_negative_indices=False
        )
        arrays.update(waiting_keys=table.keys, waiting_stamps=table.stamps, counts=counts)
        seen = counts.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return places, seen >= self._min_count

    def _whole_arrays(self) -> dict[str, Array]:
        """Returns the map's arrays, replicated on every device, after checking their types.

        The kernels trust the shapes, and restoring the wrong checkpoint could have changed them.
        """
        for name, (shape, dtype) in _layout(self._capacity, self._min_count).items():
            found = jax.typeof(self._arrays[name])
            if (found.shape, found.dtype) != (shape, dtype):
                raise ValueError(
                    f"{self!r} needs {name} of {np.dtype(dtype)}{list(shape)}, but has "
                    f"{found.dtype}{list(found.shape)}. Restore a map with the capacity and min_count "
                    "that it was saved with, and do not cast it."
                )
        return {name: _backend.replicated(jnp.asarray(x)) for name, x in self._arrays.items()}

    def __repr__(self) -> str:
        return f"IdMap({self._capacity}, min_count={self._min_count})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], tuple[int, int]]:
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in self._arrays.items()]
        return [*children], (self._capacity, self._min_count)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int], leaves: Iterable[Array]) -> IdMap:
        new = object.__new__(cls)
        new._capacity, new._min_count = static
        new._arrays = dict(zip(_layout(*static), leaves, strict=True))
        return new


def _layout(capacity: int, min_count: int) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
    """Returns the shape and dtype of each array of a map. All the arrays start as zeros.

    Checkpoints hold these arrays, so their names, shapes and dtypes must not change.
    """
    buckets, waiting = (-(-n // WIDTH) for n in (capacity, max(capacity, _LEAST_WAITING)))
    layout: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
        "keys": ((buckets, WIDTH, 2), np.uint32),
        "stamps": ((buckets, WIDTH), np.uint32),
        "clock": ((), np.uint32),
        "size": ((), np.int32),
        "evictions": ((), np.uint32),
    }
    if min_count > 1:
        layout["waiting_keys"] = (waiting, WIDTH, 2), np.uint32
        layout["waiting_stamps"] = (waiting, WIDTH), np.uint32
        layout["counts"] = (waiting * WIDTH,), np.uint32
    return layout


def _whole_number(name: str, value: int, highest: int) -> int:
    """Returns the argument called `name` as an int, after checking that it is from 1 to `highest`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer. Convert it with int().")
    if not 1 <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}. Pass a number from 1 to {highest}.")
    return operator.index(value)


def _table(arrays: dict[str, Array], prefix: str, capacity: int) -> HashTable:
    """Returns the hash table of rows, or with the prefix "waiting_" the hash table of counted ids."""
    return HashTable(arrays[f"{prefix}keys"], arrays[f"{prefix}stamps"], capacity)


def _cleared(counts: Array, places: Array) -> Array:
    """Returns `counts` with zeros at `places`, in which -1 is padding."""
    return _backend.overwrite(_backend.Overwrite(counts, places, jnp.zeros(1, counts.dtype)))


def _checked(keys: ArrayLike) -> Array:
    """Returns `keys` as a JAX array, after checking that they have the type that `encode_ids` gives."""
    found = f"a {type(keys).__name__}"
    if isinstance(keys, jax.Array | np.ndarray):
        if keys.dtype == np.uint32 and keys.shape[-1:] == (2,):
            return jnp.asarray(keys)
        found = f"{keys.dtype}{list(keys.shape)}"
    raise TypeError(
        f"An IdMap takes keys of uint32[..., 2], not {found}. Make them with "
        "jaxsparse.encode_ids(ids), outside jit."
    )


def _flat(x: Array, *last: int) -> Array:
    """Flattens the batch axes of `x` and replicates it, keeping trailing axes of sizes `last`.

    Every device must see the whole batch, so that the devices' copies of the map stay equal.
    """
    return _backend.replicated(x).reshape(-1, *last)


def _wanted(where: ArrayLike | None, keys: Array) -> Array:
    """Returns a flat boolean for each key, which is false for padding."""
    where, shape = jnp.asarray(True if where is None else where), keys.shape[:-1]
    if where.dtype != bool:
        raise TypeError(f"where has dtype {where.dtype}, but must be booleans, such as mask != 0.")
    try:
        return _flat(jnp.broadcast_to(_backend.replicated(where), shape))
    except ValueError:
        raise ValueError(
            f"where has shape {where.shape}, but the ids have shape {shape}. Give one boolean an id."
        ) from None


def _like_ids(flat: Array, keys: Array) -> Array:
    """Reshapes flat results to the shape of the ids, and shards them alike on explicit mesh axes."""
    rows, spec = flat.reshape(keys.shape[:-1]), tuple(jax.typeof(keys).sharding.spec)[:-1]
    if not any(spec):
        return rows
    return jax.sharding.reshard(rows, _backend.sharding_of(keys).update(spec=jax.P(*spec)))
