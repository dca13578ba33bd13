"""Implements the operators of SparseRows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .. import _backend
from .._backend import Entries
from .._backend.entries import concatenate
from .indices import unravel

if TYPE_CHECKING:
    from .sparse_rows import SparseRows


def values_at(operand: Any, like: SparseRows) -> Any:
    """Returns the values of a scalar, a dense array or a sparse one at the rows that `like` lists."""
    if isinstance(operand, type(like)):
        _check_same_shape(like, operand)
        return _find(operand, like._entries().ids, like._sparse_ndim)[0]
    if jnp.ndim(operand) == 0:
        return operand
    operand, shape, k = jnp.asarray(operand), like.shape, like._sparse_ndim
    padded = (1,) * (like.ndim - operand.ndim) + operand.shape
    if len(padded) != like.ndim or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise ValueError(
            f"An operand of shape {operand.shape} does not broadcast to SparseRows of shape "
            f"{shape}. Pass the whole table, not the rows that were looked up."
        )
    entries = like._entries()
    if padded[:k] == shape[:k]:
        return _backend.read_rows(operand, entries.ids, entries.table_rows, padded[k:])
    indices = tuple(unravel(entries.ids, shape[:k]).T)
    return _backend.take(operand.reshape(padded), indices)


def add(x: SparseRows, y: SparseRows) -> SparseRows:
    """Returns `x + y`, which lists the rows that either operand lists."""
    _check_same_shape(x, y)
    sparse_ndim = max(x._sparse_ndim, y._sparse_ndim)
    parts = [x._cheapest_entries(sparse_ndim), y._cheapest_entries(sparse_ndim)]
    return x._from_entries(concatenate(parts), x.shape)


def multiply(x: SparseRows, y: SparseRows) -> SparseRows:
    """Returns `x * y`, which lists the rows that both operands list."""
    _check_same_shape(x, y)
    if x._sparse_ndim < y._sparse_ndim:
        x, y = y, x
    left = x._entries()
    values, found = _find(y, left.ids, x._sparse_ndim)
    product = Entries(jnp.where(found, left.ids, -1), left.values * values, left.table_rows, False)
    return x._from_entries(product, x.shape)


def add_to_dense(dense: ArrayLike, x: SparseRows) -> Array:
    """Returns `dense + x` in the dense operand's dtype. `optax.apply_updates` arrives here."""
    if jnp.ndim(dense) == 0:
        refuse_dense_result("+", dense)
    dense = jnp.asarray(dense)
    if dense.shape != x.shape:
        raise ValueError(
            f"Cannot add SparseRows of shape {x.shape} to an array of shape {dense.shape}. "
            "Build the SparseRows with the shape of its table."
        )
    if not jnp.issubdtype(dense.dtype, jnp.inexact):
        raise TypeError(f"dense + x keeps the dense dtype, here {dense.dtype}. Cast it to a float.")
    fused = x._already_added_to(dense)
    return _backend.add_rows(dense, x._cheapest_entries()) if fused is None else fused


def matmul(x: SparseRows, dense: ArrayLike) -> Array:
    """Returns `x @ dense`, which is dense."""
    if isinstance(dense, type(x)):
        raise TypeError("x @ y needs a dense y. Write x @ y.to_dense().")
    dense = jnp.asarray(dense)
    if dense.ndim not in (1, 2) or dense.shape[0] != x.shape[-1]:
        raise ValueError(
            f"Cannot multiply SparseRows of shape {x.shape} by an array of shape {dense.shape}. "
            f"It needs a vector or a matrix with {x.shape[-1]} rows."
        )
    entries, shape = x._entries(), (*x.shape[:-1], *dense.shape[1:])
    if x._sparse_ndim < x.ndim:
        rows, count, products = entries.ids, entries.table_rows, entries.values @ dense
    else:
        rows, columns = jnp.divmod(entries.ids, max(x.shape[-1], 1))
        factors = entries.values.reshape(-1, *[1] * (dense.ndim - 1))
        count, products = math.prod(x.shape[:-1]), factors * dense.at[columns].get(mode="clip")
    return jax.ops.segment_sum(products, rows, count, indices_are_sorted=True).reshape(shape)


def refuse_dense_result(sign: str, operand: Any) -> NoReturn:
    """Raises the error for adding a scalar or a dense array to a SparseRows, or subtracting one."""
    if jnp.ndim(operand) == 0:
        raise TypeError(
            "Adding a scalar to SparseRows would fill its absent rows. Write "
            f"x.map(lambda v: v {sign} c) for the stored ones, or x.to_dense() {sign} c. "
            "To sum several, start from the first: sum(rest, first)."
        )
    dense_result = "dense + x" if sign == "+" else "-dense + x"
    raise TypeError(
        f"SparseRows {sign} a dense array is ambiguous. Write {dense_result} for a dense result, or "
        f"x {sign} jaxsparse.sparse_mask(dense, x) for a sparse one. If a stock optax "
        "transformation did this, wrap it in jaxsparse.lift."
    )


def _find(x: SparseRows, rows: Array, sparse_ndim: int) -> tuple[Array, Array]:
    """Returns the values of `x` at `rows`, and whether `x` lists each of those rows.

    The rows are numbered over the first `sparse_ndim` dimensions.
    """
    if sparse_ndim != x._sparse_ndim:
        x = x._from_entries(x._cheapest_entries(sparse_ndim), x.shape)
    entries = x._entries()
    if entries.capacity == 0:
        zeros = jnp.zeros((len(rows), *entries.values.shape[1:]), x.dtype)
        return zeros, jnp.zeros(len(rows), bool)
    places = jnp.searchsorted(entries.ids, rows)
    found = entries.ids.at[places].get(mode="clip") == rows
    places = jnp.where(found, places, entries.capacity)
    return entries.values.at[places].get(mode="fill", fill_value=0), found


def _check_same_shape(x: SparseRows, y: SparseRows) -> None:
    if x.shape != y.shape:
        raise ValueError(
            f"SparseRows of shapes {x.shape} and {y.shape} do not combine. "
            "Build both with the shape of their table."
        )
