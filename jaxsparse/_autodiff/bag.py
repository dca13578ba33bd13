"""Pooled lookups."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._backend import mesh_of, use_mesh_of, widened
from .._rows.indices import as_integers, check_range, narrow

_COMBINERS = ("sum", "mean", "sqrtn", "max")


def embedding_bag(
    table: ArrayLike,
    ids: Any,
    weights: ArrayLike | None = None,
    *,
    combiner: Literal["sum", "mean", "sqrtn", "max"] = "sum",
    segment_ids: Any = None,
    num_segments: int | None = None,
) -> Array:
    """Looks up rows and pools them, over the last axis of `ids` or over segments.

    Id -1 is padding: it is neither counted nor touched, and an empty bag gives zeros. Any other id
    outside the table raises `IndexError` in a list or a NumPy array, and in a JAX array makes its bag
    NaN, as in `jnp.take`. Half precision is pooled in float32 and rounded once.

    Args:
        table: `[rows, ...]`.
        ids: Integers, `[..., bag]`, or `[n]` with `segment_ids`.
        weights: A factor for each id's row, in the shape of `ids`.
        combiner: `sum`; `mean`, over Σ weight; `sqrtn`, over √Σ weight²; or `max`.
        segment_ids: The bag of each id, in any order. One outside the bags is padding.
        num_segments: The number of bags, which jit needs to be told.

    >>> table = jnp.array([[1.0], [3.0]])
    >>> jaxsparse.embedding_bag(table, [[0, 1], [1, -1], [-1, -1]], combiner="mean").tolist()
    [[2.0], [3.0], [0.0]]
    """
    if combiner not in _COMBINERS:
        raise ValueError(f"combiner is {combiner!r}. Choose one of {_COMBINERS}.")
    table, ids = jnp.asarray(table), as_integers(ids, "ids")
    _check_shapes(table, ids, weights, segment_ids, num_segments)
    count = len(table)
    if isinstance(ids, np.ndarray):
        check_range(ids, count, "ids", highest=count - 1)
        ids = ids.astype(np.int32)
    ids = narrow(jnp.asarray(ids), count)
    real = ids != -1
    if segment_ids is not None:
        segment_ids, num_segments = _segments(segment_ids, num_segments)
        real &= (segment_ids >= 0) & (segment_ids < num_segments)

    def pool(x: Array, maximum: bool = False) -> Array:
        if segment_ids is not None:
            reduce = jax.ops.segment_max if maximum else jax.ops.segment_sum
            return reduce(x, segment_ids, num_segments)
        return x.max(ids.ndim - 1, initial=-jnp.inf) if maximum else x.sum(ids.ndim - 1)

    def per_row(x: Array) -> Array:
        return x.reshape(*x.shape, *[1] * (table.ndim - 1))

    lookup = table.at[jnp.where(real & (ids >= 0), ids, count)]
    mesh, sharding = mesh_of(table, ids), None
    if mesh and mesh.explicit_axes:  # Whole rows go to the devices that have their ids.
        sharding = jax.NamedSharding(mesh, jax.P(*jax.typeof(ids).sharding.spec))
    with use_mesh_of(table, ids):
        rows = widened(
            lookup.get(
                mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
            )
        )
    factors = jnp.where(real, 1 if weights is None else widened(jnp.asarray(weights)), 0)
    factors = factors.astype(jnp.finfo(rows.dtype).dtype)
    if weights is not None:
        rows *= per_row(factors).astype(rows.dtype)

    if combiner == "max":
        pooled = pool(jnp.where(per_row(real), rows, -jnp.inf), maximum=True)
        pooled = jnp.where(per_row(pool(real.astype(jnp.int32)) > 0), pooled, 0)
    elif combiner == "sum":
        pooled = pool(rows)
    else:
        total = per_row(pool(factors if combiner == "mean" else factors**2))
        divisor = jnp.where(total == 0, 1, total)
        divisor = divisor if combiner == "mean" else jnp.sqrt(divisor)
        pooled = jnp.where(total == 0, 0, pool(rows) / divisor.astype(rows.dtype))
    wild = pool((real & ((ids < 0) | (ids >= count))).astype(jnp.int32)) > 0
    return jnp.where(per_row(wild), jnp.nan, pooled).astype(table.dtype)


def _segments(segment_ids: Any, num_segments: int | None) -> tuple[Array, int]:
    segment_ids = as_integers(segment_ids, "segment_ids")
    if num_segments is None:
        if isinstance(segment_ids, jax.core.Tracer):
            raise ValueError("Traced segment_ids cannot set the result's shape. Pass num_segments.")
        num_segments = int(np.max(np.asarray(segment_ids), initial=-1)) + 1
    if isinstance(segment_ids, np.ndarray):
        segment_ids = np.where(segment_ids < num_segments, segment_ids.astype(np.int64), -1).clip(
            -1
        )
    return narrow(jnp.asarray(segment_ids), num_segments), num_segments


def _check_shapes(
    table: Array, ids: Any, weights: Any, segment_ids: Any, num_segments: int | None
) -> None:
    if table.ndim == 0 or not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(
            f"table is {table.dtype}{list(table.shape)}, but must be rows of floats. "
            "The order is embedding_bag(table, ids)."
        )
    if ids.ndim == 0:
        raise ValueError("ids is a scalar, but its last axis is the bag. Pass ids[None].")
    if weights is not None and jnp.asarray(weights).shape != ids.shape:
        raise ValueError(
            f"weights has shape {jnp.asarray(weights).shape}, but ids has shape {ids.shape}. "
            "Give one weight for each id."
        )
    if segment_ids is None and num_segments is not None:
        raise ValueError("num_segments was given without segment_ids. Pass both, or neither.")
    if segment_ids is not None and (ids.ndim != 1 or np.shape(segment_ids) != ids.shape):
        raise ValueError(
            f"ids has shape {ids.shape} and segment_ids {np.shape(segment_ids)}, but both must be "
            "flat and equally long. Use reshape(-1)."
        )
