"""The IdMap class. _backend/hash_table.py decides which row an id gets."""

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

_MAX_CAPACITY = MAX_ROWS + 1 - WIDTH  # So that every slot's number is an int32.
_MAX_COUNT = 2**30
# Ids are counted in a second table. A small map gets this much, or each batch would empty it.
_LEAST_WAITING = 2**14


@jax.tree_util.register_pytree_with_keys_class
class IdMap:
    """Gives each id a row of its own in `range(capacity)`, and reuses the rows of the stalest.

    It is a pytree of plain arrays: pass it through the step, donate it, and save it with the table.
    The same batches give the same rows on any device and any number of threads.

    Each id can have one of 32 rows, which its hash picks. When none of them is free, it takes the one
    that has gone unused for the most calls of `assign`, but never from an id of the same batch.

    Args:
        capacity: The number of rows in the table. Few ids are evicted until it is 90% full.
        min_count: How many times `assign` must have seen an id before it gets a row. Counts are kept
            for as many ids as there are rows, or 16,384 if that is more, and the stalest are dropped.

    >>> rows, fresh, id_map = jaxsparse.IdMap(8).assign(jaxsparse.encode_ids(["a", "b", "a"]))
    >>> rows.tolist(), fresh.tolist(), int(id_map.size)
    ([0, 1, 0], [0, 1, -1], 2)
    >>> id_map.lookup(jaxsparse.encode_ids(["b", "c"])).tolist()
    [1, -1]
    """

    # Pickles hold these by name, and checkpoints the names in `_arrays`.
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
        return self._capacity

    @property
    def min_count(self) -> int:
        return self._min_count

    @property
    def size(self) -> Array:
        """How many ids have a row, as an int32."""
        return self._arrays["size"]

    @property
    def evictions(self) -> Array:
        """How many times an id has lost its row, as a uint32, which wraps at 2^32."""
        return self._arrays["evictions"]

    def lookup(self, keys: ArrayLike) -> Array:
        """The row of each key from `encode_ids`, or -1. It does not count as a use."""
        keys = _checked(keys)
        with _backend.use_mesh_of(self, keys):
            table = _table(self._whole_arrays(), "", self._capacity)
            return _like_ids(_backend.find(Find(table, _flat(keys, 2))), keys)

    def assign(self, keys: ArrayLike, where: ArrayLike | None = None) -> tuple[Array, Array, IdMap]:
        """Looks ids up, and gives rows to new ones. Under jit with donation it works in place.

        Args:
            keys: From `encode_ids`.
            where: Booleans that broadcast to the ids' shape. Where false, an id is padding.

        Returns:
            `(rows, fresh, id_map)`, the first two in the ids' shape. `rows` is -1 for padding, for an
            id seen too seldom, and for one whose 32 rows all belong to this batch. `fresh` has each
            newly given row once, and -1 elsewhere: pass it to `reset_rows`.
        """
        keys = _checked(keys)
        with _backend.use_mesh_of(self, keys):
            arrays, flat, wanted = self._whole_arrays(), _flat(keys, 2), _wanted(where, keys)
            clock = arrays["clock"] = jnp.maximum(arrays["clock"] + 1, 1)  # A stamp of 0 is "free".
            table = _table(arrays, "", self._capacity)
            if self._min_count > 1:
                held = _backend.find(Find(table, flat)) >= 0
                places, often = self._count(arrays, flat, wanted & ~held)
                wanted = wanted & (held | often)
            rows, fresh, evicted, table = _backend.insert(Insert(table, flat, wanted, clock))
            if self._min_count > 1:  # An id that is evicted has to earn its next row again.
                arrays["counts"] = _cleared(arrays["counts"], jnp.where(fresh >= 0, places, -1))
            arrays["keys"], arrays["stamps"] = table.keys, table.stamps
            arrays["size"] += jnp.sum(fresh >= 0, dtype=jnp.int32) - evicted.astype(jnp.int32)
            arrays["evictions"] += evicted
            leaves = map(_backend.replicated, arrays.values())
            new = self.tree_unflatten((self._capacity, self._min_count), leaves)
            return _like_ids(rows, keys), _like_ids(fresh, keys), new

    def _count(self, arrays: dict[str, Array], keys: Array, wanted: Array) -> tuple[Array, Array]:
        """Counts ids in `arrays`. Returns where each one's count is, and whether it is enough."""
        table = _table(arrays, "waiting_", len(arrays["counts"]))
        places, fresh, _, table = _backend.insert(Insert(table, keys, wanted, arrays["clock"]))
        counts = _cleared(arrays["counts"], fresh)
        # Counting stops once min_count is passed, or an id that never finds room would overflow it.
        short = counts.at[places].get(mode="clip", wrap_negative_indices=False) < self._min_count
        counts = counts.at[places].add(
            short.astype(counts.dtype), mode="drop", wrap_negative_indices=False
        )
        arrays.update(waiting_keys=table.keys, waiting_stamps=table.stamps, counts=counts)
        seen = counts.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return places, seen >= self._min_count

    def _whole_arrays(self) -> dict[str, Array]:
        """The arrays on every device. The kernels trust their shapes, which a checkpoint can change."""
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
    """The shape and dtype of each array, which are a stored format. All start as zeros."""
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
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer. Convert it with int().")
    if not 1 <= operator.index(value) <= highest:
        raise ValueError(f"{name} is {value}. Pass a number from 1 to {highest}.")
    return operator.index(value)


def _table(arrays: dict[str, Array], prefix: str, capacity: int) -> HashTable:
    return HashTable(arrays[f"{prefix}keys"], arrays[f"{prefix}stamps"], capacity)


def _cleared(counts: Array, places: Array) -> Array:
    return _backend.overwrite(_backend.Overwrite(counts, places, jnp.zeros(1, counts.dtype)))


def _checked(keys: ArrayLike) -> Array:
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
    """Every device gets the whole batch, so that their copies of the map stay alike."""
    return _backend.replicated(x).reshape(-1, *last)


def _wanted(where: ArrayLike | None, keys: Array) -> Array:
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
    """In the ids' shape and, where their type says how they are sharded, sharded alike."""
    rows, spec = flat.reshape(keys.shape[:-1]), tuple(jax.typeof(keys).sharding.spec)[:-1]
    if not any(spec):
        return rows
    return jax.sharding.reshard(rows, _backend.sharding_of(keys).update(spec=jax.P(*spec)))
