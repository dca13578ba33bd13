"""Defines `IdMap`, which assigns the rows of a table to raw ids.

admission.py decides which ids get rows, and rehash.py moves ids into a map of another size. This file
adds the checks, and makes the map a pytree that works under jit and on a mesh.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .. import _backend
from .._backend import Find, Overwrite
from .._backend.hash_table import without_slots
from .._compat import is_traced
from . import admission, rehash
from .admission import layout, row_table, waiting_table
from .flax_hook import register_with_flax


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
        self._capacity, self._min_count = admission.checked_settings(capacity, min_count)
        self._arrays = {
            name: _backend.on_huge_pages(jnp.zeros(*spec))
            for name, spec in layout(self._capacity, self._min_count).items()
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
        """Returns how many ids have lost their rows for lack of room, as a uint32 that wraps at 2^32."""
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
            table = row_table(self._whole_arrays(), self._capacity)
            return _like_ids(_backend.run(Find(table, _flat(keys, 2))), keys)

    def assign(self, keys: ArrayLike, where: ArrayLike | None = None) -> tuple[Array, Array, IdMap]:
        """Looks ids up, and gives rows to new ids. Under jit with donation, the map changes in place.

        Call it once in a step, with all the ids that the table will be given. A second call may evict
        an id of the first, and give its row to another id while the step still uses that row.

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
            rows, fresh = admission.assign(
                _Operations(), arrays, self._capacity, self._min_count, flat, wanted
            )
            return _like_ids(rows, keys), _like_ids(fresh, keys), self._with(arrays)

    def remove(self, keys: ArrayLike) -> IdMap:
        """Forgets ids, and frees their rows. Under jit with donation, the map changes in place.

        A freed row keeps its weights until `assign` gives it to another id and lists it in `fresh`.
        A removed id's count towards `min_count` starts again, and `evictions` does not change.

        Args:
            keys: The result of `encode_ids`. Ids may repeat, and need not be in the map.

        Returns:
            The map without those ids. All other ids keep their rows.

        >>> _, _, id_map = jaxsparse.IdMap(8).assign(jaxsparse.encode_ids([10, 20]))
        >>> id_map.remove(jaxsparse.encode_ids([10])).lookup(jaxsparse.encode_ids([10, 20])).tolist()
        [-1, 1]
        """
        keys = _checked(keys)
        with _backend.use_mesh_of(self, keys):
            arrays, flat = self._whole_arrays(), _flat(keys, 2)
            table = row_table(arrays, self._capacity)
            rows = _backend.run(Find(table, flat))
            table = without_slots(table, rows)
            arrays.update(keys=table.keys, stamps=table.stamps)
            # After sorting, each distinct row is greater than the row or the -1 before it.
            rises = jnp.diff(jnp.sort(rows), prepend=-1) > 0
            arrays["size"] -= jnp.sum(rises, dtype=jnp.int32)
            if self._min_count > 1:  # A count is cleared when its hash slot is next taken.
                table = waiting_table(arrays)
                table = without_slots(table, _backend.run(Find(table, flat)))
                arrays.update(waiting_keys=table.keys, waiting_stamps=table.stamps)
            return self._with(arrays)

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """Lists the ids that have a row, in the order of their rows. Call it outside jit.

        Returns:
            `(keys, rows)` as NumPy arrays of `uint32[size, 2]` and `int32[size]`. The keys are those
            of `encode_ids`, and `keys.view(np.int64)[:, 0]` turns them back into integers. For
            unsigned ids, use `np.uint64`. A string cannot be recovered from its hash.

        >>> _, _, id_map = jaxsparse.IdMap(8).assign(jaxsparse.encode_ids([2**40, -7]))
        >>> keys, rows = id_map.items()
        >>> keys.view("int64")[:, 0].tolist(), rows.tolist()
        ([1099511627776, -7], [0, 1])
        """
        arrays = self._host_arrays("items")
        rows = np.flatnonzero(arrays["stamps"]).astype(np.int32)
        return arrays["keys"].reshape(-1, 2)[rows], rows

    def resize(self, capacity: int) -> tuple[IdMap, np.ndarray]:
        """Moves the ids into a map of another capacity, where they get other rows. Call it outside jit.

        Growing keeps every id. Shrinking places the most recently used ids first, and counts those
        that find no room in `evictions`. Each id's age, and the counts towards `min_count`, carry over.

        Args:
            capacity: The new number of rows.

        Returns:
            `(id_map, rows)`. `rows` is `int32[capacity]`, and has for each row of the new map the old
            row of its id, or -1 if it is free. Pass it to `select_rows`, to move the table likewise.

        Raises:
            ValueError: If the map grows so little that some id finds no room. Growing by half
                suffices, even for a full map.

        >>> _, _, id_map = jaxsparse.IdMap(2).assign(jaxsparse.encode_ids(["a", "b"]))
        >>> id_map, rows = id_map.resize(4)
        >>> id_map.capacity, rows.tolist()
        (4, [0, 1, -1, -1])
        """
        capacity, min_count = admission.checked_settings(capacity, self._min_count)
        old = self._host_arrays("resize")
        arrays, rows = rehash.resized(old, self._capacity, capacity, min_count)
        if capacity >= self._capacity and (lost := int(old["size"] - arrays["size"])):
            roomy = max(self._capacity * 3 // 2, capacity * 5 // 4)
            raise ValueError(
                f"A capacity of {capacity} has no room for {lost} of the {old['size']} ids in {self!r}, "
                "since each id can take only one of 32 rows. Give the map more room, as in "
                f"resize({roomy})."
            )
        like = self._whole_arrays()["clock"]  # The sharding of a scalar suits arrays of any rank.
        # A map that is not committed to a device stays free to follow a sharded table.
        place = like.sharding if like.committed else None
        leaves = (_backend.on_huge_pages(jnp.array(x, device=place)) for x in arrays.values())
        return self.tree_unflatten((capacity, min_count), leaves), rows

    def _with(self, arrays: Mapping[str, Array]) -> IdMap:
        """Returns a map like this one that holds `arrays`, replicated on every device."""
        leaves = (_backend.replicated(arrays[name]) for name in self._arrays)
        return self.tree_unflatten((self._capacity, self._min_count), leaves)

    def _check(self, arrays: Mapping[str, Any]) -> None:
        """Raises unless `arrays` have the names, shapes and dtypes of this map's arrays.

        The kernels trust the shapes, and restoring the wrong checkpoint could have changed them.
        """
        needed = {
            name: f"{np.dtype(dtype)}{list(shape)}"
            for name, (shape, dtype) in layout(self._capacity, self._min_count).items()
        }
        types = {name: jax.typeof(x) for name, x in arrays.items()}
        found = {name: f"{x.dtype}{list(x.shape)}" for name, x in types.items()}
        for name in needed | found:
            if needed.get(name) != found.get(name):
                raise ValueError(
                    f"{self!r} needs {name} of {needed.get(name)}, but has {found.get(name)}. Restore "
                    "a map with the capacity and min_count that it was saved with, and do not cast it."
                )

    def _whole_arrays(self) -> dict[str, Array]:
        """Returns the map's arrays, checked, and replicated on every device."""
        self._check(self._arrays)
        return {name: _backend.replicated(jnp.asarray(x)) for name, x in self._arrays.items()}

    def _host_arrays(self, method: str) -> dict[str, np.ndarray]:
        """Returns the map's arrays in NumPy, or raises an error that names the calling `method`."""
        arrays = self._whole_arrays()
        if is_traced(arrays, jnp.zeros(1)):  # Under jit, even a new array is traced.
            raise TypeError(
                f"IdMap.{method} was called under jit or another transformation, but it reads the map "
                "on the host. Call it between steps."
            )
        return {name: np.asarray(x) for name, x in arrays.items()}

    def _restored(self, saved: Mapping[str, Any]) -> IdMap:
        """Returns a map like this one that holds the arrays which flax has read from a file."""
        self._check(saved)
        return self._with(saved)

    def __repr__(self) -> str:
        return f"IdMap({self._capacity}, min_count={self._min_count})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], tuple[int, int]]:
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in self._arrays.items()]
        return [*children], (self._capacity, self._min_count)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int], leaves: Iterable[Array]) -> IdMap:
        new = object.__new__(cls)
        new._capacity, new._min_count = static
        new._arrays = dict(zip(layout(*static), leaves, strict=True))
        return new


register_with_flax(IdMap, lambda id_map: dict(id_map._arrays), IdMap._restored)


class _Operations:
    """Implements `admission.Operations` for JAX's arrays."""

    find = insert = staticmethod(_backend.run)

    def clear(self, counts: Array, places: Array, where: Array) -> Array:
        zero = jnp.zeros(1, counts.dtype)
        return _backend.overwrite(Overwrite(counts, jnp.where(where, places, -1), zero))

    def increment(self, counts: Array, places: Array, where: Array) -> Array:
        ones = where.astype(counts.dtype)
        return counts.at[places].add(ones, mode="drop", wrap_negative_indices=False)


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
