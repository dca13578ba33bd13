"""Defines the rules that create scatters: the transposes of gathers, dynamic slices and static slices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from ...._backend import MAX_ROWS, replicated
from ...._jaxprs import shape_of
from ..interpreter import sparsity_rule
from ..products import rows_of
from ..values import (
    Dense,
    Scatter,
    ScatterSum,
    Sparsity,
    Value,
    add,
    blocked,
    each,
    indices_under,
    is_zero,
)
from .layout import place


@sparsity_rule("scatter-add")
def _scatter_add(eqn: JaxprEqn, operand: Value, indices: Value, updates: Value) -> Sparsity:
    """Describes the transpose of a gather, in factored form if the updates are a pooled gradient."""
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.outvars[0])
    batch_shape = shape_of(eqn.invars[1])[:-1]
    count = math.prod(batch_shape)
    clip = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    whole_rows = lax.ScatterDimensionNumbers((len(batch_shape),), (0,), (0,))
    if numbers == whole_rows and updates.product and updates.array.shape[-1:] == shape[1:]:
        rows = rows_of(updates.product, updates.array.dtype)
        if rows is not None:
            ids = _within(replicated(indices.array).reshape(count, 1), shape[0] - 1, clip=clip)
            rows = jax.tree.map(replicated, rows)
            factored = Scatter(ids, rows.values, True, rows.source, rows.weights)
            return add(eqn, operand.sparsity, ScatterSum((factored,)))

    window_axes = list(numbers.update_window_dims)
    batch_axes = [axis for axis in range(updates.array.ndim) if axis not in window_axes]
    sizes = iter(updates.array.shape[axis] for axis in window_axes)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = [1 if axis in single else next(sizes) for axis in range(len(shape))]
    blocks = jnp.transpose(replicated(updates.array), batch_axes + window_axes).reshape(
        count, *window
    )

    columns = jnp.reshape(
        replicated(indices.array), (count, len(numbers.scatter_dims_to_operand_dims))
    )
    starts = {axis: columns[:, i] for i, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    for axis, source in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        starts[axis] = lax.broadcasted_iota(jnp.int32, batch_shape, source).reshape(count)
    return add(
        eqn, operand.sparsity, _noting_waste(eqn, updates, _blocks(eqn, blocks, starts, clip=clip))
    )


@sparsity_rule("scatter")
def _scatter(eqn: JaxprEqn, operand: Value, *rest: Value) -> Sparsity:
    """Treats a scatter of unique indices into zeros as an add.

    vmap turns the transpose of a dynamic slice into such a scatter.
    """
    if is_zero(operand.sparsity) and eqn.params["unique_indices"]:
        return _scatter_add(eqn, operand, *rest)
    return blocked(eqn, [operand.sparsity])


@sparsity_rule("dynamic_update_slice")
def _dynamic_update_slice(eqn: JaxprEqn, operand: Value, update: Value, *starts: Value) -> Sparsity:
    """Describes the transpose of a dynamic slice, which writes one block into zeros."""
    shape, window = shape_of(eqn.outvars[0]), shape_of(eqn.invars[1])
    if not is_zero(operand.sparsity):
        return blocked(eqn, [operand.sparsity])
    if len(shape) > 2 and isinstance(update.sparsity, ScatterSum) and update.sparsity.looked_up:
        # As in tables[feature][ids]: the slice is itself a table.
        corner = [
            _within(x.array, size - part, clip=True)
            for x, size, part in zip(starts, shape, window, strict=True)
        ]
        return each(eqn, update.sparsity, lambda scatter: place(scatter, window, shape, corner))
    corners = {axis: jnp.reshape(x.array, 1) for axis, x in enumerate(starts)}
    static = all(isinstance(atom, Literal) for atom in eqn.invars[2:])
    block = jnp.expand_dims(replicated(update.array), 0)
    return _noting_waste(eqn, update, _blocks(eqn, block, corners, clip=True, looked_up=not static))


@sparsity_rule("pad")
def _pad(eqn: JaxprEqn, operand: Value, filler: Value) -> Sparsity:
    """Describes the transpose of a static slice, which pads the slice's gradient with zeros."""
    shape, window = shape_of(eqn.outvars[0]), shape_of(eqn.invars[0])
    config = eqn.params["padding_config"]
    if (
        not shape
        or not is_zero(filler.sparsity)
        or any(min(low, high) < 0 for low, high, _ in config)
    ):
        return blocked(eqn, [operand.sparsity])
    sparsity = operand.sparsity
    if isinstance(sparsity, Dense):
        k = 1 + max((a for a in range(len(shape) - 1) if window[a] == 1 < shape[a]), default=0)
        if 2 * math.prod(window[:k]) > math.prod(shape[:k]):
            return blocked(eqn, [sparsity])  # A slice of most rows is a dense use.
        rows = jnp.arange(window[0], dtype=jnp.int32)[:, None]
        sparsity = ScatterSum(
            (Scatter(rows, jnp.asarray(replicated(operand.array)), looked_up=False).finer(k),)
        )
    corner, strides = [int(low) for low, _, _ in config], [int(gap) + 1 for _, _, gap in config]
    return each(eqn, sparsity, lambda scatter: place(scatter, window, shape, corner, strides))


def _noting_waste(eqn: JaxprEqn, updates: Value, result: Sparsity) -> Sparsity:
    """Marks `result` as costly if its lookup reads much of a table for a second one to read little.

    The first lookup of `table[order][ids]` is an example: its gradient has a row for all of `order`.
    """
    inner, shape, size = updates.sparsity, shape_of(eqn.outvars[0]), jnp.size(updates.array)
    if not (isinstance(inner, ScatterSum) and inner.looked_up and isinstance(result, ScatterSum)):
        return result
    needed = sum(len(s.indices) * math.prod(s.values.shape[1:]) for s in inner.scatters)
    capacity = sum(len(scatter.indices) for scatter in result.scatters)
    if 8 * needed > size or (8 * size < math.prod(shape) and 2 * capacity < shape[0]):
        return result
    return each(eqn, result, lambda scatter: dataclasses.replace(scatter, costly=eqn))


def _blocks(
    eqn: JaxprEqn, blocks: Array, starts: dict[int, Array], *, clip: bool, looked_up: bool = True
) -> Sparsity:
    """Describes blocks that are added into zeros of the shape of the equation's result.

    Args:
        eqn: The equation.
        blocks: `[n, *window]` values.
        starts: For each indexed axis, the `[n]` positions of the blocks. On other axes they start at 0.
        clip: Whether a block that does not fit is moved inside the array. Otherwise it is dropped.
        looked_up: False if the positions are static.

    Returns:
        One scatter, or dense if a block covers the whole array.
    """
    shape, (count, *window) = shape_of(eqn.outvars[0]), blocks.shape
    if blocks.size == 0:
        k = 1 if shape else 0
        empty = Scatter(jnp.zeros((0, k), jnp.int32), jnp.zeros((0, *shape[k:]), blocks.dtype))
        return ScatterSum((empty,)) if shape else Dense(eqn)
    k = _sparse_ndim(shape, window, sorted(starts))
    if k == 0:
        return Dense(eqn)
    zeros = jnp.zeros(count, jnp.int32)
    corner = [
        _within(starts[axis], size - window[axis], clip=clip) if axis in starts else zeros
        for axis, size in enumerate(shape)
    ]
    fits = jnp.all(jnp.stack(corner) >= 0, axis=0)
    if tuple(window[k:]) != shape[k:]:
        row = jnp.zeros((*window[:k], *shape[k:]), blocks.dtype)
        blocks = jax.vmap(lambda *x: lax.dynamic_update_slice(row, x[0], x[1:]))(
            blocks, *[zeros] * k, *corner[k:]
        )
    indices = indices_under(jnp.stack(corner[:k], axis=1), window[:k], fits)
    return ScatterSum((Scatter(indices, blocks.reshape(len(indices), *shape[k:]), looked_up),))


def _sparse_ndim(shape: Sequence[int], window: Sequence[int], indexed: Sequence[int]) -> int:
    """Returns how many leading axes to index, or zero if the window is the whole array.

    They reach to the last indexed axis on which one position is picked, or else to the first on which
    the window is partial.
    """
    partial = [axis for axis in indexed if window[axis] < shape[axis]]
    picked = [axis for axis in partial if window[axis] == 1]
    if not partial:
        return int(0 in indexed and shape[0] == 1)
    k = 1 + (picked[-1] if picked else partial[0])
    # If single entries are too many to number in an int32, list their rows. If the rows are too many
    # as well, `to_entries` raises.
    return k - 1 if k == len(shape) > 1 and math.prod(shape) > MAX_ROWS else k


def _within(start: Any, last: int, *, clip: bool) -> Array:
    """Returns int32 starts. Those outside `[0, last]` are clipped, or without `clip` become -1."""
    start = jnp.asarray(start)
    start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
    if clip:
        return jnp.clip(start, 0, last).astype(jnp.int32)
    return jnp.where((start >= 0) & (start <= last), start.astype(jnp.int32), -1)
