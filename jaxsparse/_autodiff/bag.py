"""Defines `embedding_bag`, which looks up rows and pools each bag of them into one row."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .. import _backend
from .._backend import Bags, along_rows, widened
from .._compat import is_traced
from .._rows.indices import as_integers, check_range, narrow

Integers: TypeAlias = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
_COMBINERS = ("sum", "mean", "sqrtn", "max")


def embedding_bag(
    table: ArrayLike,
    ids: Integers,
    weights: ArrayLike | None = None,
    *,
    combiner: Literal["sum", "mean", "sqrtn", "max"] = "sum",
    segment_ids: Integers | None = None,
    num_segments: int | None = None,
    offsets: Integers | None = None,
    padding_id: int | None = None,
) -> Array:
    """Looks up rows and pools them: over the last axis of `ids`, between offsets, or by segment.

    Id -1 is padding: it is not counted and touches no row, and an empty bag gives zeros. Any other id
    outside the table raises `IndexError` if `ids` is a list or a NumPy array. In a JAX array such an id
    makes its bag NaN, as in `jnp.take`. Half precision is pooled in float32 and rounded once.

    On the CPU's kernels only `max` materializes a row for each id. The other combiners do not, either
    here or in the gradient from `jaxsparse.grad`.

    Args:
        table: Floats, of shape `[rows, ...]`.
        ids: Integers, of shape `[..., bag]`, or `[n]` with `offsets` or `segment_ids`.
        weights: A factor for each id's row, in the shape of `ids`.
        combiner: `"sum"` adds the weighted rows, `"mean"` divides that sum by Σ weight, and `"sqrtn"`
            divides it by √Σ weight². `"max"` takes the largest value in each column.
        segment_ids: The bag of each id, in any order. An id whose segment is no bag is padding.
        num_segments: The number of bags. It is required if `segment_ids` is traced.
        offsets: `[bags + 1]` ascending positions: bag i is `ids[offsets[i]:offsets[i + 1]]`. Ids in no
            bag are padding, so batches can keep one size. Offsets that decrease or lie outside the ids
            raise `ValueError`, or make every bag NaN if they are traced.
        padding_id: A further id to treat as padding, like -1.

    Returns:
        One row for each bag, in the table's dtype. The shape is `[*ids.shape[:-1], *table.shape[1:]]`,
        or `[bags, *table.shape[1:]]` with `offsets` or `segment_ids`.

    >>> table = jnp.array([[1.0], [3.0]])
    >>> jaxsparse.embedding_bag(table, [[0, 1], [1, -1], [-1, -1]], combiner="mean").tolist()
    [[2.0], [3.0], [0.0]]
    >>> jaxsparse.embedding_bag(table, [0, 1, 1, 0], offsets=[0, 1, 3]).tolist()
    [[1.0], [6.0]]
    """
    if combiner not in _COMBINERS:
        raise ValueError(f"combiner is {combiner!r}. Choose one of {_COMBINERS}.")
    table = jnp.asarray(table)
    _check_table(table, ids)
    given = as_integers(ids, "ids")
    factors = None if weights is None else jnp.asarray(weights)
    _check_shapes(given, factors)
    if factors is not None:
        factors = widened(factors).astype(jnp.finfo(_backend.widen(table.dtype)).dtype)
    bags, valid = Bags(table, _row_ids(given, len(table), padding_id), factors), None
    with _backend.use_mesh_of(bags):
        if offsets is not None or segment_ids is not None:
            # Such a bag may span devices, so the ids' sharding says nothing about the result's.
            offsets, segment_ids = map(_backend.untyped, (offsets, segment_ids))
            bags = Bags(table, _backend.untyped(bags.ids), _backend.untyped(factors))
        if offsets is not None:
            if segment_ids is not None or num_segments is not None:
                raise ValueError("Both offsets and segments were given. Pass one or the other.")
            bags, valid = _between_offsets(bags, as_integers(offsets, "offsets"))
        elif segment_ids is not None:
            bags = _by_segment(bags, as_integers(segment_ids, "segment_ids"), num_segments)
        elif num_segments is not None:
            raise ValueError("num_segments was given without segment_ids. Pass both, or neither.")
        outside = _reduce(bags, (bags.ids < -1) | (bags.ids >= len(table)), maximum=True)
        invalid = outside if valid is None else outside | ~valid
        marked = dataclasses.replace(bags, invalid=invalid)
        if combiner == "sum":  # The back end's result is then final, so XLA need not pass over it.
            return _without_gradient(_sum(marked), invalid).astype(table.dtype)
        pooled = _maximum(bags) if combiner == "max" else _combined(bags, combiner)
        return marked.with_nans(pooled).astype(table.dtype)


@jax.custom_jvp
def _without_gradient(sums: Array, invalid: Array) -> Array:
    """Returns the sums, of which the invalid ones pass no gradient on, so that no row turns NaN."""
    return sums


@_without_gradient.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    sums, invalid = primals
    mask = jnp.broadcast_to(along_rows(invalid, sums), sums.shape)
    return sums, jnp.where(mask, 0, tangents[0])


def _row_ids(ids: Array | np.ndarray, count: int, padding_id: int | None) -> Array:
    """Converts ids to int32 with -1 for all padding, and checks the range of NumPy ids."""
    if padding_id is not None:
        limits, padding_id = jnp.iinfo(ids.dtype), operator.index(padding_id)
        padding_id = padding_id if limits.min <= padding_id <= limits.max else None
    is_padding = None if padding_id is None else ids == ids.dtype.type(padding_id)
    if isinstance(ids, np.ndarray):
        check_range(
            ids if is_padding is None else ids[~is_padding], count, "ids", highest=count - 1
        )
        ids = ids.astype(np.int32)
    rows = narrow(jnp.asarray(ids), count)
    return rows if is_padding is None else jnp.where(is_padding, -1, rows)


def _between_offsets(bags: Bags, offsets: Array | np.ndarray) -> tuple[Bags, Array]:
    """Returns the bags that `offsets` delimits, and a scalar that says if the offsets are valid."""
    size = bags.ids.size
    if bags.ids.ndim != 1 or offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(
            f"ids has shape {bags.ids.shape} and offsets {offsets.shape}, but both must be flat, "
            "with one offset more than there are bags. Pass ids.reshape(-1), and end the offsets "
            "with the number of ids."
        )
    if not is_traced(offsets):
        _check_offsets(np.asarray(offsets), size)
    bounds = narrow(jnp.asarray(offsets), size + 1)
    valid = (bounds[0] >= 0) & (bounds[-1] <= size) & jnp.all(bounds[:-1] <= bounds[1:])
    places = jnp.arange(size, dtype=jnp.int32)
    ids = jnp.where(valid & (places >= bounds[0]) & (places < bounds[-1]), bags.ids, -1)
    return dataclasses.replace(bags, ids=ids, offsets=bounds, count=len(bounds) - 1), valid


def _by_segment(bags: Bags, segments: Array | np.ndarray, count: int | None) -> Bags:
    """Returns the bags that `segments` assigns, with the ids of no bag turned into padding."""
    if bags.ids.ndim != 1 or segments.shape != bags.ids.shape:
        raise ValueError(
            f"ids has shape {bags.ids.shape} and segment_ids {segments.shape}, but both must be "
            "flat and equally long. Flatten both with reshape(-1)."
        )
    if count is None:
        if is_traced(segments):
            raise ValueError(
                "segment_ids is traced, so the number of bags cannot be read from it. "
                "Pass num_segments."
            )
        count = max(int(np.asarray(segments).max()) + 1, 0) if segments.size else 0
    if isinstance(segments, np.ndarray):
        segments = np.where(segments < count, segments.astype(np.int64), -1).clip(-1)
    segments = narrow(jnp.asarray(segments), count)
    ids = jnp.where((segments >= 0) & (segments < count), bags.ids, -1)
    return dataclasses.replace(bags, ids=ids, segment_ids=segments, count=count)


def _reduce(bags: Bags, x: Array, maximum: bool = False) -> Array:
    """Returns each bag's sum or maximum of `x`, which has a number or a row for each id."""
    if bags.count is not None:
        reduce = jax.ops.segment_max if maximum else jax.ops.segment_sum
        return reduce(x, _backend.segments_of(bags), bags.count)
    axis = bags.ids.ndim - 1
    if x.dtype == bool:
        return x.any(axis)
    return x.max(axis, initial=-jnp.inf) if maximum else x.sum(axis)


def _maximum(bags: Bags) -> Array:
    """Returns the entrywise maximum of each bag's rows, or zeros for an empty bag."""
    rows, real = _backend.rows_of(bags), bags.ids != -1
    pooled = _reduce(bags, jnp.where(along_rows(real, rows), rows, -jnp.inf), maximum=True)
    return jnp.where(along_rows(_reduce(bags, real, maximum=True), pooled), pooled, 0)


def _combined(bags: Bags, combiner: str) -> Array:
    """Pools by `mean` or `sqrtn`. A bag whose divisor is zero gives zeros."""
    real, dtype = bags.ids != -1, jnp.finfo(bags.dtype).dtype
    factors = jnp.where(real, 1 if bags.weights is None else bags.weights, 0).astype(dtype)
    if bags.weights is not None:
        # Scaling all the weights of a bag changes neither `mean` nor `sqrtn`. Dividing them by about
        # the largest keeps their squares from overflowing or underflowing. A power of two rounds
        # nothing, so weights that cancel still do.
        largest = lax.stop_gradient(_reduce(bags, jnp.abs(factors), maximum=True))
        scale = _power_of_two_below(largest)
        factors /= _for_each_id(bags, jnp.where(scale > 0, scale, 1))
        bags = dataclasses.replace(bags, weights=factors)
    pooled = _sum(bags)
    total = along_rows(_reduce(bags, factors if combiner == "mean" else factors**2), pooled)
    divisor = jnp.where(total == 0, 1, total)
    divisor = divisor if combiner == "mean" else jnp.sqrt(divisor)
    return jnp.where(total == 0, 0, pooled / divisor.astype(pooled.dtype))


def _power_of_two_below(x: Array) -> Array:
    """Rounds floats toward zero to a power of two, by clearing the bits of the mantissa."""
    bits, mantissa = (
        lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"),
        jnp.finfo(x.dtype).nmant,
    )
    return lax.bitcast_convert_type(bits >> mantissa << mantissa, x.dtype)


def _sum(bags: Bags) -> Array:
    """Returns the weighted sum of each bag's rows."""
    if bags.table.ndim <= 2 or bags.table.size == 0 or _backend.mesh_of(bags):
        return _backend.sum_bags(bags)
    matrix = bags.table.reshape(len(bags.table), -1)  # Only a matrix's gradient stays factored.
    return _backend.sum_bags(dataclasses.replace(bags, table=matrix)).reshape(bags.shape)


def _for_each_id(bags: Bags, x: Array) -> Array:
    """Spreads one number for each bag so that it broadcasts against the ids."""
    if bags.count is None:
        return x[..., None]
    return (
        x.at[_backend.segments_of(bags)].get(mode="clip") if bags.count else jnp.ones((), x.dtype)
    )


def _check_offsets(offsets: np.ndarray, size: int) -> None:
    if offsets.min() < 0 or offsets.max() > size:
        outside = offsets.min() if offsets.min() < 0 else offsets.max()
        raise ValueError(
            f"offsets holds {outside}, but there are {size} ids. Keep every offset from 0 to {size}."
        )
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0]
        raise ValueError(
            f"offsets falls from {offsets[at]} to {offsets[at + 1]} at position {at + 1}, but must "
            "ascend. If these are the bags' lengths, pass np.cumsum([0, *lengths])."
        )


def _check_table(table: Array, ids: Integers) -> None:
    if table.ndim and jnp.issubdtype(table.dtype, jnp.inexact):
        return
    is_swapped = not table.ndim or jnp.issubdtype(getattr(ids, "dtype", int), jnp.inexact)
    fix = (
        "The order is embedding_bag(table, ids)."
        if is_swapped
        else "Tables must be floats, so cast or dequantize this one: table.astype('float32')."
    )
    raise TypeError(f"table is {table.dtype}{list(table.shape)}, but must be rows of floats. {fix}")


def _check_shapes(ids: Array | np.ndarray, weights: Array | None) -> None:
    if ids.ndim == 0:
        raise ValueError("ids is a scalar, but needs a last axis to pool over. Pass ids[None].")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"weights has shape {weights.shape}, but ids has shape {ids.shape}. "
            "Give one weight for each id."
        )
